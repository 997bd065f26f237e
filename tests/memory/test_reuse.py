"""What becomes of memory between two allocations."""

import contextlib
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import backed_bytes, hold, refused, until

import emu
from emu.collective.direct import MovePlan
from emu.memory.holes import Holes

FLOATS = ["f2", "f4", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("dtype", FLOATS)
def test_fresh_memory_reads_as_nan(emu_device, dtype):
    emu_device.zeros(5000, dtype).free()
    assert np.isnan(emu_device.empty(5000, dtype).numpy()).all()
    assert not emu_device.zeros(5000, dtype).numpy().view("u1").any()


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 30)), max_size=60))
def test_holes_agree_with_a_map_of_every_byte(steps):
    holes, is_free, taken = Holes(10, 110), [False] * 10 + [True] * 100, {}
    for slot, size in steps:
        if slot in taken:
            start, size = taken.pop(slot)
            holes.give_back(start, size)
            is_free[start : start + size] = [True] * size
        elif (start := holes.take(size)) is None:
            assert not any(all(is_free[at : at + size]) for at in range(len(is_free) - size + 1))
        else:
            assert is_free[start : start + size] == [True] * size
            is_free[start : start + size] = [False] * size
            taken[slot] = (start, size)
        assert holes.is_all_free == (not taken)


def test_an_allocation_does_not_look_at_every_hole(emu_device):
    def lines_run_beside(holes):
        kept = [emu_device.empty(4) for _ in range(2 * holes)]
        del kept[::2]
        emu_device.memory_info()
        lines = []
        sys.settrace(tracer := lambda frame, event, _: lines.append(event) or tracer)
        try:
            emu_device.empty(2000)
        finally:
            sys.settrace(outer)
        return len(lines)

    outer = sys.gettrace()
    assert lines_run_beside(1000) < 2 * lines_run_beside(10)


def start_slow_kernel(stream, target):
    """A kernel that has begun, and writes 99 only when the returned function is called."""
    began, go = threading.Event(), threading.Event()

    def kernel(array):
        began.set()
        go.wait()
        array[:] = 99

    stream.launch(kernel, writes=[target])
    began.wait()
    return go.set


@pytest.mark.parametrize("count", [1, 100_000])
def test_a_running_kernel_cannot_write_into_the_next_allocation(emu_device, count):
    s, old = emu_device.stream(), emu_device.zeros(count, "i4")
    finish = start_slow_kernel(s, old)
    old.free()
    assert emu_device.memory_info()[0] == emu_device.memory_info()[1]
    new = emu_device.zeros(count, "i4")
    finish()
    with refused(107017, "was freed"):
        s.synchronize()
    assert not new.numpy().any()
    assert emu_device.zeros(count, "i4").offset == old.offset  # the addresses come back once the kernel is done


@pytest.mark.ranks(2)
def test_nor_can_a_peers_kernel():
    dev = emu.device()
    old = dev.zeros(16, "i4")
    key = emu.exchange(old.export())[0]
    if emu.rank() == 1:
        finish = start_slow_kernel(dev.default_stream, dev.open_memory(key))
    emu.barrier()
    old.free()
    new = dev.zeros(16, "i4")
    emu.barrier()
    if emu.rank() == 1:
        finish()
        with refused(107017, "freed by its exporter"):
            dev.synchronize()
    emu.barrier()
    assert not new.numpy().any()


@pytest.mark.ranks(1, device_memory="8M")
def test_a_stream_that_never_finishes_does_not_use_up_the_memory():
    dev = emu.device()
    release = hold(dev.stream())
    for _ in range(300):
        dev.empty(1_000_001, "u1").free()
    assert backed_bytes() < 100_000
    release()


@pytest.mark.ranks(1)
def test_of_two_threads_that_free_one_buffer_one_is_refused():
    dev, errors = emu.device(), []
    buffers = [dev.zeros(4) for _ in range(2000)]
    sys.setswitchinterval(1e-6)

    def free_all():
        for buffer in buffers:
            try:
                buffer.free()
            except emu.EmuError as error:
                errors.append(error.code)

    threads = [threading.Thread(target=free_all) for _ in range(2)]
    [thread.start() for thread in threads]
    until(lambda: not any(thread.is_alive() for thread in threads))
    assert errors == [107017] * 2000 and dev.memory_info()[0] == dev.memory_info()[1]


@pytest.mark.ranks(2)
def test_nor_can_a_peer_that_is_still_working_on_an_aborted_collective(tmp_path, monkeypatch):
    dev, comm, count = emu.device(), emu.world(), 1 << 20
    s, old = dev.stream(), dev.array(np.ones(count), "f4")
    run = MovePlan.run

    def run_late(plan):
        (tmp_path / "working").touch()
        until((tmp_path / "reallocated").exists)
        run(plan)
        (tmp_path / "written").touch()

    if emu.rank() == 0:  # it is a sharer, however many there are
        monkeypatch.setattr(MovePlan, "run", run_late)
    comm.all_reduce(old, old, stream=s)
    if emu.rank() == 1:
        until((tmp_path / "working").exists)
        s.destroy(force=True)
        old.free()
        new = [dev.zeros(count) for _ in range(2)]
        (tmp_path / "reallocated").touch()
        until((tmp_path / "written").exists)
        assert not any(each.numpy().any() for each in new)
    else:
        with contextlib.suppress(emu.EmuError):  # its own share may have been the last
            s.synchronize()
    emu.barrier()
