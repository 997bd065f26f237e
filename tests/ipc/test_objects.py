import os
import re
import signal
import stat
import sys
import threading
import time

import posix_ipc
import pytest
from support import run, started, until

from emu import EmuError
from emu.ipc.mutex import Mutex
from emu.ipc.names import MissingName, Uid
from emu.ipc.parking import ParkingLot, wake
from emu.ipc.segment import HUGE_PAGE, PAGE, Segment
from emu.ipc.semaphore import BinarySemaphore, Semaphore

IMPORTS = "from emu.ipc.mutex import *; from emu.ipc.segment import *; from emu.ipc.semaphore import *; import sys\n"


def test_unique_ids_have_the_stubs_shape_and_do_not_repeat(new_uid):
    ids = [str(new_uid()) for _ in range(1000)]
    assert len(set(ids)) == 1000
    assert all(re.fullmatch(r"[0-9a-f]{8}-[0-9a-f]{8}-[0-9a-f]{8}", text) for text in ids)
    assert str(Uid.find(f"hccl-sem-{ids[0]}")) == ids[0]


def test_objects_are_private_to_the_user(new_uid):
    semaphore, mutex = Semaphore.create(new_uid()), Mutex.create(new_uid())
    for name in (f"sem.{semaphore.name}", mutex.segment.name):
        assert stat.S_IMODE(os.stat(f"/dev/shm/{name}").st_mode) == 0o600


@pytest.mark.parametrize("opener", [Semaphore.open, Mutex.open, lambda uid: Segment.open(f"hccl-dmem-{uid}")])
def test_opening_a_missing_name_fails_and_creates_nothing(new_uid, opener):
    uid = new_uid()
    with pytest.raises(MissingName, match=str(uid)):
        opener(uid)
    assert not [name for name in os.listdir("/dev/shm") if str(uid) in name]


def test_creating_a_taken_name_fails(new_uid):
    uid = new_uid()
    kept = Semaphore.create(uid, 1), Mutex.create(uid)
    for kind in (Semaphore, Mutex):
        with pytest.raises(EmuError, match="taken"):
            kind.create(uid)
    assert kept[0].value == 1


@pytest.mark.parametrize(("kind", "tokens"), [(Semaphore, 3), (BinarySemaphore, 1)])
def test_semaphores_count_or_saturate(new_uid, kind, tokens):
    semaphore = kind.create(new_uid())
    for _ in range(3):
        semaphore.give()
    assert posix_ipc.Semaphore(f"/{semaphore.name}").value == tokens
    assert [semaphore.take(0) for _ in range(4)] == [True] * tokens + [False] * (4 - tokens)


def test_a_timed_take_expires_and_another_process_can_end_one(new_uid):
    semaphore = Semaphore.create(new_uid())
    before = time.monotonic()
    assert not semaphore.take(0.05)
    assert time.monotonic() - before >= 0.05
    with started(sys.executable, "-c", IMPORTS + f"Semaphore.open({semaphore.uid!r}).give()"):
        assert semaphore.take(60)


def test_a_signal_handlers_exception_ends_a_take(new_uid):
    source = f"""
import signal
signal.signal(signal.SIGALRM, lambda *_: (signal.alarm(0), sys.exit(7)))
semaphore = Semaphore.open({Semaphore.create(new_uid()).uid!r})
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
semaphore.take()
"""
    assert run(sys.executable, "-c", IMPORTS + source).returncode == 7


def test_a_mutex_is_recursive_and_only_its_holder_gives_it(new_uid):
    mutex = Mutex.create(new_uid())

    def elsewhere():
        taken = []
        thread = threading.Thread(target=lambda: taken.append(mutex.take(0.01) and not mutex.give()))
        thread.start()
        thread.join()
        return taken[0]

    assert mutex.take() and mutex.take(0)
    mutex.give()
    assert not elsewhere()
    mutex.give()
    assert elsewhere()
    with pytest.raises(EmuError, match="does not hold"):
        mutex.give()


def test_a_mutex_survives_its_holders_death(new_uid):
    uid = new_uid()
    mutex = Mutex.create(uid)
    with started(
        sys.executable, "-c", IMPORTS + f"m = Mutex.open({uid!r}); m.take(); m.take(); print(flush=True); input()"
    ) as holder:
        holder.stdout.readline()
        assert not mutex.take(0.01)
        holder.send_signal(signal.SIGKILL)
        assert mutex.take(60)
    mutex.give()
    assert run(sys.executable, "-c", IMPORTS + f"sys.exit(not Mutex.open({uid!r}).take(0))").returncode == 0


def test_a_segment_lives_until_its_last_user_even_if_one_is_killed(new_uid):
    name = f"hccl-dmem-{new_uid()}"
    descriptors = len(os.listdir("/proc/self/fd"))
    first = Segment.create(name, 100)
    assert len(os.listdir("/proc/self/fd")) == descriptors
    first.bytes[:2] = b"hi"
    source = f"s = Segment.open({name!r}); print(bytes(s.bytes[:3]), s.size, flush=True); input()"
    with started(sys.executable, "-c", IMPORTS + source) as other:
        assert other.stdout.readline() == "b'hi\\x00' 100\n"
        del first
        view = Segment.open(name).bytes
    assert os.path.exists(f"/dev/shm/{name}")
    del view
    until(lambda: not os.path.exists(f"/dev/shm/{name}"))


def test_a_segment_is_backed_only_where_reserved(new_uid):
    segment = Segment.create(f"hccl-dmem-{new_uid()}", 1 << 30, reserve=PAGE)

    def backed():
        return os.stat(f"/dev/shm/{segment.name}").st_blocks * 512

    assert backed() == PAGE
    segment.reserve(8 * PAGE, 4 * PAGE)
    assert backed() == 5 * PAGE
    segment.release(8 * PAGE + 1, 4 * PAGE - 1)
    assert backed() == 2 * PAGE


def test_a_lot_wakes_only_those_who_wait_for_the_tag(new_uid):
    lot = ParkingLot.create(new_uid())
    bells = [Semaphore.create(new_uid()) for _ in range(5)]
    for bell, tag in zip(bells, [1, 2, 1, 1, 2], strict=True):
        lot.park(tag, bell)
    lot.leave(bells[2])
    wake(lot.unpark(1))
    assert [bell.value for bell in bells] == [1, 0, 0, 1, 0]
    wake(lot.unpark(1) + lot.unpark(2, 1))
    assert sum(bell.value for bell in bells) == 3


def test_huge_pages_stay_inside_their_range_and_are_given_back(new_uid):
    segment = Segment.create(f"hccl-dmem-{new_uid()}", (16 << 20) + 8, reserve=PAGE)
    start, size = 25 * PAGE, 9 << 20

    def backed():
        return os.stat(f"/dev/shm/{segment.name}").st_blocks * 512

    segment.bytes[0], before = 7, backed()
    segment.reserve(start, size, unused=True)
    assert backed() - before == size and segment.address % HUGE_PAGE == 0
    assert segment.bytes[start : start + size] == bytes(size) and segment.bytes[0] == 7
    segment.release(start, size)
    assert backed() == before
