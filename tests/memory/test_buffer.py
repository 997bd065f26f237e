import ctypes
import resource
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import EMURUN, backed_bytes, hold, refused, run, with_own_shm

import emu


class NameMap(ctypes.Structure):
    """rt_name_map_stub_t with its size and offset widened."""

    _fields_ = (
        ("real_name", ctypes.c_char * 106),
        ("mapped_name", ctypes.c_char * 106),
        ("mem_size", ctypes.c_uint64),
        ("valid_flag", ctypes.c_int32),
        ("offset", ctypes.c_uint64),
    )


@pytest.mark.ranks(2)
def test_any_sub_range_can_be_exported_and_its_name_map_leads_to_the_bytes():
    dev, peer = emu.device(), 1 - emu.rank()
    x = dev.array(np.arange(100, dtype="i2") + 1000 * emu.rank())
    key = emu.exchange(x[10:50][3:8].export())[peer]
    (path,) = Path("/dev/shm").glob(f"hccl-dmem-{key.removesuffix('-memory')}*")
    entry = NameMap.from_buffer_copy(path.read_bytes())
    assert (entry.mapped_name.decode(), entry.mem_size, entry.valid_flag) == (path.name, 10, 1)
    raw = np.fromfile(f"/dev/shm/{entry.real_name.decode()}", "i2", 5, offset=entry.offset)
    theirs = dev.open_memory(key)
    assert raw.tolist() == theirs.numpy().tolist() == list(range(13 + 1000 * peer, 18 + 1000 * peer))
    theirs[:99].write([-1] * 5)
    emu.barrier()
    assert np.flatnonzero(x.numpy() < 0).tolist() == [13, 14, 15, 16, 17]


@pytest.mark.ranks(1)
def test_views_and_overlapping_copies_match_numpy():
    dev = emu.device()
    bound = st.integers(-40, 40) | st.none()

    @given(bound, bound, st.integers(0, 32), st.booleans())
    def check(start, stop, source, through_import):
        model = np.arange(32, dtype="i4")
        x = dev.array(model)
        view = x[start:stop]
        assert view.numpy().tolist() == model[start:stop].tolist()
        source = min(source, 32 - len(view))
        origin = dev.open_memory(x.export()) if through_import else x
        dev.default_stream.copy(view, origin[source : source + len(view)])
        dev.synchronize()
        model[start:stop] = model[source : source + len(view)].copy()
        assert x.numpy().tolist() == model.tolist()

    check()


@pytest.mark.ranks(1)
def test_allocations_never_overlap_and_give_their_pages_back():
    dev = emu.device()
    dev.empty(1).free()
    idle = backed_bytes()

    @given(st.lists(st.tuples(st.integers(0, 20_000), st.integers(0, 5)), max_size=40))
    def check(steps):
        slots = {}
        for mark, (size, slot) in enumerate(steps, 1):
            slots[slot] = (mark, dev.zeros(size, "u1"))
            assert not slots[slot][1].numpy().any()
            slots[slot][1].write(np.full(size, mark, "u1"))
        assert all((buffer.numpy() == mark).all() for mark, buffer in slots.values())
        slots.clear()
        assert dev.memory_info()[0] == dev.memory_info()[1]
        assert backed_bytes() == idle

    check()


@pytest.mark.ranks(1)
def test_10000_allocations_under_1024_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    buffers = [emu.device().array([index] * 5) for index in range(10_000)]
    assert [buffer.numpy()[4] for buffer in buffers] == list(range(10_000))


@pytest.mark.ranks(1)
def test_a_dropped_buffer_is_freed_unless_exported_or_queued():
    dev = emu.device()
    s = dev.stream()

    def used():
        free, total = dev.memory_info()
        return total - free

    out = dev.zeros(1024, "u1")
    release = hold(s)
    s.copy(out, dev.array(np.full(1024, 7, "u1")))
    assert used() == 2048
    release()
    s.synchronize()
    assert used() == 1024 and (out.numpy() == 7).all()
    key = out.export()
    del out
    assert used() == 1024 and (dev.open_memory(key).numpy() == 7).all()


@pytest.mark.ranks(2)
def test_freed_memory_is_refused_to_views_tasks_and_importers():
    dev = emu.device()
    s, x, y = dev.stream(), dev.zeros(4, name="x"), dev.zeros(4)
    theirs = dev.open_memory(emu.exchange(x.export())[1 - emu.rank()])
    view, release = x[:2], hold(s)
    s.copy(y, x)
    with refused(107000, "whole one"):
        view.free()
    emu.barrier()
    x.free()
    emu.barrier()
    release()
    for use in (s.synchronize, view.numpy, x.free, x.export, lambda: s.copy(y, x)):
        with refused(107017, r"buffer 'x' was freed at test_buffer.py:\d+"):
            use()
    with refused(107017, "freed by its exporter"):
        theirs.numpy()
    theirs.free()


@pytest.mark.ranks(1)
def test_bad_arguments_are_refused_and_change_nothing():
    dev = emu.device()
    s, x = dev.stream(), dev.array([1, 2, 3, 4], "i1")
    for message, call in {
        "lengths differ": lambda: s.copy(x, dev.zeros(5, "i1")),
        "types differ": lambda: s.reduce(x, dev.zeros(4, "u1")),
        "not ndarray": lambda: s.copy(x, np.zeros(4, "i1")),
        "cannot write 3 values": lambda: x.write([1, 2, 3]),
        "do not all fit int8": lambda: x.write([1, 2, 3, 300]),
        "float64 values do not": lambda: x.write([1, 2, 3, 0.5]),
        "step is 1": lambda: x[::2],
        "slices only": lambda: x[0],
        "whole number of": lambda: x.view("f8"),
        "not -1": lambda: dev.empty(-1),
        "is 1-D": lambda: dev.empty((2, 2)),
        "not a dtype": lambda: dev.empty(1, "float33"),
        "numbers and bools": lambda: dev.array(["a"]),
        "at most 200 bytes": lambda: dev.empty(1, name="n" * 201),
    }.items():
        with refused(107000, message):
            call()
    s.synchronize()
    assert x.numpy().tolist() == [1, 2, 3, 4]
    assert dev.array(np.array([[1, 2], [3, 4]], ">i4").T).numpy().tolist() == [1, 3, 2, 4]


def test_a_mapping_outlives_its_exporter(program):
    path = program("""
        dev = emu.device()
        key, pid = emu.exchange((dev.array([1, 2, 3]).export(), os.getpid()))[0]
        x = dev.open_memory(key)
        emu.barrier()
        while emu.rank() and os.path.exists(f"/proc/{pid}"): time.sleep(0.001)
        print(x.numpy())
    """)
    assert run(EMURUN, "-n", 2, path).stdout == "[1 2 3]\n" * 2


def test_a_device_has_a_capacity(program):
    path = program("""
        dev = emu.device(); x = dev.empty(3 << 20, "u1")
        try: dev.empty(2 << 20, "u1")
        except emu.EmuError as error: print(error.code, error)
        x.free(); print(dev.empty(4 << 20, "u1").nbytes)
    """)
    first, second = run(EMURUN, "--device-memory", "4M", path).stdout.splitlines()
    assert first.startswith("207001 device 0 is out of memory: 2 MiB wanted, with 3 MiB of 4 MiB in use")
    assert second == str(4 << 20)


def test_a_full_shm_is_an_error_and_not_sigbus(program):
    path = program("""
        dev = emu.device(); s = dev.stream(); kept = []; emu.barrier()
        if emu.rank() == 1:
            emu.exchange(1); sys.exit()
        def fill(make):
            try:
                while True: kept.append(make())
            except emu.EmuError as error:
                print(error.code, "/dev/shm is full" in str(error), "--shm-size" in str(error))
        for size in (1 << 30, 1 << 20, 1000):
            fill(lambda: dev.zeros(size, "u1"))
        for make in (dev.notify, dev.event, dev.stream, lambda: s.sleep(0), lambda: emu.exchange(b"x" * 9999)):
            fill(make)
        kept.clear()
        print(dev.zeros(4 << 20, "u1").numpy().sum(), emu.exchange(1))
    """)
    done = with_own_shm(f"emurun -n 2 {path} && ls /dev/shm", size="8m")
    assert (done.stdout, done.stderr) == ("207001 True True\n" * 8 + "0 [1, 1]\n", "")


@pytest.mark.ranks(1)
def test_freeing_under_a_running_task_is_an_error():
    dev = emu.device()
    s, x = dev.stream(), dev.zeros(8)
    s.launch(lambda out: x.free(), writes=[x])
    with refused(107017, "was freed"):
        s.synchronize()


@pytest.mark.ranks(1)
def test_host_integers_arrive_exactly_or_are_refused():
    assert emu.device().array([2**64 - 1, 2**63 + 1, 1], "u8").numpy().tolist() == [2**64 - 1, 2**63 + 1, 1]
    with refused(107000, "do not all fit"):
        emu.device().array([100], "int4")
