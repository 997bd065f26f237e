import ctypes
import math
import os
from pathlib import Path

import numpy as np
import pytest
from support import EMURUN, hold, is_blocked, refused, run, until

import emu


class ShmNotify(ctypes.Structure):
    """rt_shm_notify_t, laid out by ctypes as a C compiler would."""

    _fields_ = (
        ("device_id", ctypes.c_int32),
        ("name", ctypes.c_char * 128),
        ("name_flag", ctypes.c_uint64),
        ("ref_cnt", ctypes.c_uint64),
        ("occupied_flag", ctypes.c_uint64 * 1024),
        ("record_cnt", ctypes.c_uint64 * 1024),
    )


class ShmIpcName(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 128), ("notify_id", ctypes.c_uint64))


@pytest.mark.ranks(2)
def test_another_process_finds_the_stubs_layouts():
    assert (ctypes.sizeof(ShmNotify), ctypes.sizeof(ShmIpcName)) == (16536, 136)
    dev = emu.device()
    notifies = [dev.notify() for _ in range(4)]
    notifies[1].destroy()
    dev.default_stream.record(notifies[2])
    dev.synchronize()
    peer = 1 - emu.rank()
    key = emu.exchange(notifies[3].export())[peer]
    (path,) = Path("/dev/shm").glob(f"hccl-notify-stub-{key.removesuffix('-notify')}*")
    entry = ShmIpcName.from_buffer_copy(path.read_bytes())
    assert entry.notify_id == 3
    assert entry.name.decode().startswith(f"hccl-notify-stub-{os.environ['EMU_JOB']}")
    pool = ShmNotify.from_buffer_copy(Path("/dev/shm", entry.name.decode()).read_bytes())
    assert (pool.device_id, pool.name, pool.name_flag, pool.ref_cnt) == (peer, entry.name, 1, 3)
    assert list(pool.occupied_flag) == [1, 0, 1, 1] + [0] * 1020
    assert list(pool.record_cnt) == [0, 0, 1] + [0] * 1021
    emu.barrier()


@pytest.mark.ranks(1)
def test_the_1025th_notify_is_refused_until_one_is_destroyed():
    dev = emu.device()
    notifies = [dev.notify() for _ in range(1024)]
    assert [notify.id for notify in notifies] == list(range(1024))
    with refused(207009, "device 0 .* all 1024 are in use"):
        dev.notify()
    assert emu.device(1).notify().id == 0
    notifies[500].destroy()
    again, s = emu.device(0).notify(), dev.stream()
    s.record(again)
    s.wait(again)
    s.synchronize()
    assert again.id == 500


@pytest.mark.ranks(1)
def test_an_early_record_is_kept_and_each_record_releases_one_wait():
    dev = emu.device()
    s, other, n = dev.stream(), dev.stream(), dev.notify()
    other.record(n)
    other.synchronize()
    s.wait(n)
    s.synchronize()
    s.wait(n)
    until(lambda: is_blocked(s))
    assert not s.query()
    other.record(n)
    s.synchronize()


@pytest.mark.ranks(2)
def test_data_sent_before_a_record_is_there_after_the_wait():
    dev = emu.device()
    s, inbox, full, empty = dev.stream(), dev.zeros(1000, "i8"), dev.notify(), dev.notify()
    keys = emu.exchange((inbox.export(), full.export(), empty.export()))[1 - emu.rank()]
    peer_inbox, peer_full, peer_empty = dev.open_memory(keys[0]), *map(dev.open_notify, keys[1:])
    seen = []
    for step in range(1000):
        s.copy(peer_inbox, dev.array(np.full(1000, step)))
        s.record(peer_full)
        s.wait(full)
        s.launch(lambda values: seen.append((values.min(), values.max())), reads=[inbox])
        s.record(peer_empty)
        s.wait(empty)
    s.synchronize()
    assert seen == [(step, step) for step in range(1000)]
    emu.barrier()


@pytest.mark.ranks(8, expect="lost-signal", notify_mode="stub")
def test_in_stub_mode_no_record_from_many_ranks_is_lost():
    dev = emu.device()
    s, n = dev.stream(), dev.notify()
    root = dev.open_notify(emu.exchange(n.export())[0])
    for _ in range(50 if emu.rank() else 7 * 50):
        s.record(root) if emu.rank() else s.wait(n)
    s.synchronize()
    emu.barrier()
    s.wait(n)
    until(lambda: is_blocked(s))
    s.destroy(force=True)


@pytest.mark.parametrize(
    ("mode", "expected"), [("stub", "record blocks\nwait passes\n"), ("hardware", "record passes\nwait blocks\n")]
)
def test_a_second_record_waits_or_merges(program, mode, expected):
    path = program("""
        dev = emu.device(); a, b, n = dev.stream(), dev.stream(), dev.notify()
        def outcome(stream):
            while not (stream.query() or stream.executor.actor.is_waiting):
                time.sleep(0.001)
            return "passes" if stream.query() else "blocks"
        a.record(n); a.record(n)
        print("record", outcome(a))
        b.wait(n); dev.synchronize(); b.wait(n)
        print("wait", outcome(b))
        b.destroy(force=True)
    """)
    assert run(EMURUN, "--notify-mode", mode, path).stdout == expected


@pytest.mark.ranks(2)
def test_a_stale_key_or_handle_never_reaches_the_slots_next_owner():
    dev = emu.device()
    s, old = dev.stream(), dev.notify("old")
    key = emu.exchange(old.export())[1 - emu.rank()]
    stale = dev.open_notify(key)
    release = hold(s)
    s.record(stale)
    emu.barrier()
    old.destroy()
    new = dev.notify("new")
    assert new.id == old.id
    emu.barrier()
    release()
    with refused(107017, "notify 'old' was destroyed by its owner"):
        s.synchronize()
    with refused(107000, "has destroyed"):
        dev.open_notify(key)
    for use in (old.destroy, old.export, lambda: s.record(old), lambda: s.wait(old)):
        with refused(107017, "was destroyed"):
            use()
    emu.barrier()
    s.wait(new, timeout=math.inf)
    until(lambda: is_blocked(s))
    new.destroy()
    with refused(107017, "notify 'new' was destroyed"):
        s.synchronize()


@pytest.mark.ranks(2)
def test_an_importer_records_but_neither_waits_nor_frees():
    dev = emu.device()
    s, mine = dev.stream(), dev.notify("ready")
    key = emu.exchange(mine.export())[1 - emu.rank()]
    theirs = dev.open_notify(key)
    assert theirs.name == "ready"
    with refused(107000, "the owner waits, and importers record"):
        s.wait(theirs)
    theirs.destroy()
    s.record(dev.open_notify(key))
    s.wait(mine)
    s.synchronize()
    emu.barrier()


@pytest.mark.ranks(1, expect="slow-rank")
def test_a_wait_times_out_and_the_stream_goes_on():
    dev = emu.device()
    s, n, ran = dev.stream(), dev.notify("late"), []
    for timeout in (0, -1, math.nan, "5"):
        with refused(107000, "timeout"):
            s.wait(n, timeout=timeout)
    s.wait(n, timeout=0.05)
    s.callback(lambda: ran.append(1))
    until(s.query)
    with refused(107020, r"(?s)test_notify.py:\d+.*notify 'late'"):
        s.synchronize()
    assert ran == [1]
    s.synchronize()
