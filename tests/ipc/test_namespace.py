"""Leases, and the life of a job's names."""

import contextlib
import os
import threading

import pytest
from support import names_of

from emu.ipc import files, locks
from emu.ipc.namespace import Namespace, is_leased, job_file


def enter(job):
    return Namespace.enter(job, lambda fd: os.ftruncate(fd, 1))


@pytest.fixture
def space():
    entered = enter(int.from_bytes(os.urandom(4), "little"))
    yield entered
    entered.leave()


def test_a_lease_has_one_holder_and_costs_no_descriptor(space):
    descriptors = os.listdir("/proc/self/fd")
    rival = enter(space.job)
    assert rival.take_lease(5)
    assert os.listdir("/proc/self/fd") == descriptors
    assert not space.take_lease(5)
    assert space.is_leased(5) and not space.is_leased(4)
    rival.leave()
    assert not space.is_leased(5)
    assert space.take_lease(5)


def test_the_last_to_leave_removes_the_names(space):
    other = enter(space.job)
    space.leave()
    assert names_of(f"{space.job:08x}")
    other.leave()
    assert not names_of(f"{space.job:08x}")


def test_an_observer_does_not_mistake_a_later_job_for_its_own(space):
    observer = Namespace(space.job)
    space.leave()
    later = enter(space.job)
    later.take_lease(0)
    assert is_leased(space.job, 0)
    assert not observer.in_use() and not observer.is_leased(0)
    later.leave()


def test_a_holder_that_cannot_be_seen_is_not_declared_dead(space, without_descriptors):
    holder = enter(space.job)
    holder.take_lease(0)
    with without_descriptors():
        assert space.is_leased(0)
    files.unlink(job_file(space.job))
    assert space.is_leased(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_takes_a_lease_does_not_keep_it(space, monkeypatch):
    reader, writer = os.pipe()
    children = []

    def fork():
        pid = os.fork()
        if pid == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        children.append(pid)

    forker = threading.Thread(target=fork)
    held_lock = locks.HeldLock

    def fork_at_the_worst_moment(fd):
        forker.start()
        forker.join(0.2)  # it has to wait for us
        return held_lock(fd)

    monkeypatch.setattr(locks, "HeldLock", fork_at_the_worst_moment)
    with contextlib.closing(Namespace(space.job)) as holder:
        assert holder.take_lease(0)
        forker.join()
    survived = space.is_leased(0)
    os.close(writer)
    os.close(reader)
    os.waitpid(children[0], 0)
    assert not survived
