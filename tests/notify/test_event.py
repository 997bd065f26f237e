import ctypes
import os
import threading
from pathlib import Path

import posix_ipc
import pytest
from support import hold, is_blocked, names_of, refused, until

import emu


class EventShareInfo(ctypes.Structure):
    """rt_event_share_info_stub_t, laid out by ctypes as a C compiler would."""

    _fields_ = (("record_status", ctypes.c_int32), ("sem", ctypes.c_char * 36), ("mutex", ctypes.c_char * 38))


@pytest.mark.ranks(2)
def test_another_process_finds_the_stubs_layout():
    assert ctypes.sizeof(EventShareInfo) == 80
    job, dev = os.environ["EMU_JOB"], emu.device()
    s, event = dev.stream(), dev.event()

    def peers_info():
        emu.barrier()
        (path,) = Path("/dev/shm").glob(f"hccl-event-{job}-{1 - emu.rank():08x}-*")
        info = EventShareInfo.from_buffer_copy(path.read_bytes())
        emu.barrier()
        return info

    info = peers_info()
    assert info.record_status == 0
    assert info.sem.startswith(f"hccl-sem-{job}".encode()) and len(info.sem) == 35
    assert info.mutex.startswith(f"hccl-mutex-{job}".encode()) and len(info.mutex) == 37
    assert posix_ipc.Semaphore("/" + info.sem.decode()).value == 0
    assert Path("/dev/shm", info.mutex.decode()).exists()
    release = hold(s)
    s.record(event)
    assert peers_info().record_status == 1
    release()
    event.synchronize()
    assert peers_info().record_status == 2


@pytest.mark.ranks(1)
def test_without_a_record_everything_passes():
    dev = emu.device()
    s, other, event = dev.stream(), dev.stream(), dev.event()
    assert event.query()
    event.synchronize()
    release, release_other = hold(s), hold(other)
    s.wait(event)
    other.record(event)  # too late for that wait
    release()
    s.synchronize()
    assert not event.query()
    with refused(507047, "timed out"):
        event.synchronize(timeout=0.01)
    release_other()


@pytest.mark.ranks(1)
def test_a_wait_binds_to_its_own_record_whichever_finishes_first():
    dev = emu.device()
    slow, fast, first, second = (dev.stream() for _ in range(4))
    event = dev.event()
    release = hold(slow)
    slow.record(event)
    first.wait(event)
    until(lambda: is_blocked(first))
    fast.record(event)
    second.wait(event)
    second.synchronize()
    assert event.query() and not first.query()
    release()
    first.synchronize()


@pytest.mark.ranks(4)
def test_one_record_releases_every_stream_and_thread_of_every_rank():
    dev = emu.device()
    own, source = dev.event(), dev.stream()
    event = dev.open_event(emu.exchange(own.export())[0])
    streams = [dev.stream() for _ in range(3)]
    for recorder in range(4):
        if emu.rank() == recorder:
            release = hold(source)
            source.record(event)
        emu.barrier()
        thread = threading.Thread(target=event.synchronize)
        thread.start()
        for s in streams:
            s.wait(event)
        until(lambda: all(map(is_blocked, streams)))
        assert thread.is_alive() and not event.query()
        emu.barrier()
        if emu.rank() == recorder:
            release()
        thread.join()
        dev.synchronize()
        assert event.query()
        emu.barrier()


@pytest.mark.ranks(1)
def test_an_event_orders_streams_of_two_devices():
    first = emu.device(0)
    event, x, consumer, seen = first.event(), first.zeros(1), first.stream(), []
    producer = emu.device(1).stream()
    producer.sleep(0.02)
    producer.launch(lambda out: out.fill(5), writes=[x])
    producer.record(event)
    emu.device(0)
    consumer.wait(event)
    consumer.launch(lambda values: seen.append(values[0]), reads=[x])
    event.destroy()
    consumer.synchronize()
    assert seen == [5]


@pytest.mark.ranks(1)
def test_elapsed_time():
    dev = emu.device()
    s, start, end = dev.stream(), dev.event(), dev.event()
    with refused(507000, "never recorded"):
        start.elapsed_time(end)
    release = hold(s)
    s.record(start)
    s.sleep(0.03)
    s.record(end)
    with refused(107006, "synchronize it first"):
        start.elapsed_time(end)
    release()
    end.synchronize()
    assert 0.03 <= start.elapsed_time(end) == -end.elapsed_time(start) < 90


@pytest.mark.ranks(1)
def test_waiters_fail_if_the_record_is_dropped():
    dev = emu.device()
    s, waiter, event = dev.stream(), dev.stream(), dev.event()
    s.sleep(1000)
    s.record(event)
    waiter.wait(event)
    s.destroy(force=True)
    with refused(107023, "stopped before it did"):
        waiter.synchronize()


@pytest.mark.ranks(1)
def test_dropped_and_destroyed_events_leave_no_names():
    dev = emu.device()
    s = dev.stream()
    dev.event()
    s.sleep(0.01)
    s.synchronize()
    before = len(names_of(os.environ["EMU_JOB"]))
    for step in range(200):
        event = dev.event()
        s.record(event)
        if step % 2:
            event.export()
            event.destroy()
    s.synchronize()
    assert len(names_of(os.environ["EMU_JOB"])) <= before + 1  # a host thread's semaphore
