"""A job's names: who keeps them alive, and who removes them.

The job's own file, ``hccl-job-<id>``, is created first and removed last. Its bytes carry locks (see ``locks``):

* ``_GUARD``: held briefly to create, join or remove the job.
* ``_USERS``: shared by every process of the job. A job that nobody holds or keeps is dead.

A *lease* is something that one live process has at a time, such as being rank 3. It is a lock on an empty file of its
own, because the kernel walks all the locks of a file to answer a query or to close it.

Whoever has ``KEEPER_LEASE`` *keeps* the job alive while none of its ranks runs: a launcher, or else the janitor.
"""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import ClassVar

from emu.errors import EmuError
from emu.ipc import files, locks
from emu.ipc.lifetime import token_for
from emu.ipc.names import DEVICE_MEMORY, EVIDENCE, JOB, SHM_DIR, MissingName, OutOfDescriptors, explain, path_of

KEEPER_LEASE = 0

_GUARD = 0
_USERS = 1
_LEASE = 0  # the byte of a lease's file
# Evidence counts too: a thread can write some after its process has removed the job. The stub's prefixes do not count,
# since the stub itself may be using them.
_SIGN_OF_A_JOB = re.compile(f"(?:{JOB}|{EVIDENCE})([0-9a-f]{{8}})(?:-.*)?")


def job_file(job: int) -> str:
    return f"{JOB}{job:08x}"


def lease_file(job: int, lease: int) -> str:
    return f"{job_file(job)}-lease-{lease}"


def _release_all(held: dict[str, locks.HeldLock]) -> None:
    while held:
        _, lock = held.popitem()
        lock.release()


class Namespace:
    """A handle on a job's file. By itself it only observes; ``enter`` gives a handle that keeps the job alive.

    It owns the locks that were taken through it, and no descriptor. Any thread may query it, close it or leave it.
    ``close()`` drops the locks, and ``is_open`` says that this has not happened yet. In a forked child, every
    handle is closed.
    """

    instances: ClassVar[weakref.WeakSet[Namespace]] = weakref.WeakSet()

    def __init__(self, job: int) -> None:
        self.job = job
        self._name = job_file(job)
        self._inode = _inode_of(self._name)  # a later job with the same id has another
        if self._inode is None:
            raise MissingName(self._name)
        self._held: dict[str, locks.HeldLock] = {}  # by the name of the locked file
        self._open = [True]  # popping is atomic, so of several threads that close the handle, one does the work
        self._token = token_for(_release_all, self._held)
        self.instances.add(self)

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def close(self) -> bool:
        """Returns whether this call did the work."""
        try:
            self._open.pop()
        except IndexError:
            return False
        _release_all(self._held)
        return True

    @classmethod
    def enter(cls, job: int, populate: Callable[[int], None] | None) -> Namespace:
        """Join a live job. If there is none, ``populate(fd)`` fills the file of a new one; None refuses instead."""
        flags = os.O_CREAT if populate else 0
        while True:
            with files.opened(job_file(job), flags) as fd, locks.locked(fd, _GUARD, wait=True):
                if space := cls._enter_guarded(job, fd, populate):
                    return space

    @classmethod
    def _enter_guarded(cls, job: int, fd: int, populate: Callable[[int], None] | None) -> Namespace | None:
        """None if the file turns out to be a dead job's, so that the caller must open the name again."""
        status = os.fstat(fd)
        if status.st_nlink == 0:
            return None
        space = cls(job)
        if space.in_use():
            space._take(job_file(job), _USERS, shared=True)
            return space
        if status.st_size or populate is None:
            _remove_names(job)
            return None
        try:
            populate(fd)
            space._take(job_file(job), _USERS, shared=True)
        except BaseException:
            with contextlib.suppress(OutOfDescriptors):
                _remove_names(job)
            raise
        return space

    def leave(self) -> None:
        """Let go of the job, and remove its names if nobody else holds it."""
        if self.close():
            with contextlib.suppress(MissingName, OutOfDescriptors):  # the next sweep removes what is left
                _remove_if_dead(self.job, 0, wait=True)

    def in_use(self) -> bool:
        """Whether any process holds or keeps the job."""
        return self.is_held() or self._is_locked(lease_file(self.job, KEEPER_LEASE), _LEASE)

    def is_held(self) -> bool:
        """Whether any process has entered the job, and has not left."""
        return self._is_locked(self._name, _USERS)

    def take_lease(self, lease: int) -> bool:
        """Whether the lease was free. This process then has it until the handle is closed."""
        name = lease_file(self.job, lease)
        return name in self._held or self._take(name, _LEASE)

    def give_back(self, lease: int) -> None:
        self._held.pop(lease_file(self.job, lease)).release()

    def is_leased(self, lease: int) -> bool:
        """Whether a live process has the lease. If we cannot find out, it has: a guess must not declare a rank dead."""
        name = lease_file(self.job, lease)
        if name in self._held:
            return True
        try:
            if self._is_locked(name, _LEASE):
                return True
        except EmuError:
            return True
        # The file of a job that we hold is gone only if something outside the emulator has removed it.
        return self._name in self._held and not self._is_current()

    def _is_current(self) -> bool:
        """Whether the name still leads to our job's file. If so, it has done so all along."""
        return _inode_of(self._name) == self._inode

    def _is_locked(self, name: str, byte: int) -> bool:
        try:
            return locks.is_locked(name, byte) and self._is_current()
        except FileNotFoundError:
            return False
        except OSError as error:
            raise explain(error, name, verb="open") from None

    def _take(self, name: str, byte: int, *, shared: bool = False) -> bool:
        if not self._is_current():
            raise MissingName(self._name)
        try:
            lock = locks.try_lock(name, byte, shared=shared)
        except OSError as error:
            raise explain(error, name, verb="lock") from None
        if lock is not None:
            self._held[name] = lock
        return lock is not None


@contextlib.contextmanager
def guarded(ident: int) -> Iterator[None]:
    """A lock among processes that have no job yet. It looks like a dead job, so a sweep removes what a kill leaves."""
    while True:
        with files.opened(job_file(ident), os.O_CREAT) as fd, locks.locked(fd, _GUARD, wait=True):
            if os.fstat(fd).st_nlink:
                try:
                    yield
                finally:
                    if not os.fstat(fd).st_size:  # else a job happens to have this id
                        files.unlink(job_file(ident))
                return


def share_keeper(kept: int, job: int) -> None:
    """Have the keeper of one job keep another too. It need not even know: a lock belongs to a file, not to a name."""
    try:
        os.link(path_of(lease_file(kept, KEEPER_LEASE)), path_of(lease_file(job, KEEPER_LEASE)))
    except OSError as error:
        raise explain(error, "a job") from None


def open_keepers_lease(job: int) -> int:
    """A descriptor that keeps the job for as long as any process has it open."""
    fd = files.open_fd(lease_file(job, KEEPER_LEASE), os.O_CREAT)
    locks.share(fd, _LEASE)
    return fd


def stop_keeping(job: int) -> None:
    files.unlink(lease_file(job, KEEPER_LEASE))


def remove_device_memory(job: int, ranks: Collection[int]) -> None:
    """That of ranks that have ended. Mappings stay valid."""
    prefixes = tuple(f"{DEVICE_MEMORY}{job:08x}-{rank:08x}-" for rank in ranks)
    for name in _all_names() if prefixes else ():
        if name.startswith(prefixes):
            files.unlink(name)


def jobs() -> list[int]:
    """The ids of this user's jobs, live or dead."""
    found = set()
    for name in _all_names():
        if (match := _SIGN_OF_A_JOB.fullmatch(name)) and int(match[1], 16) not in found:
            with contextlib.suppress(FileNotFoundError):
                if os.lstat(path_of(name)).st_uid == os.geteuid():
                    found.add(int(match[1], 16))
    return sorted(found)


def sweep() -> dict[int, int]:
    """Remove what this user's dead jobs left. Returns the number of names removed, by job."""
    removed = {}
    for job in jobs():
        with contextlib.suppress(EmuError):
            if count := _remove_if_dead(job, os.O_CREAT, wait=False):
                removed[job] = count
    return removed


def is_leased(job: int, lease: int) -> bool:
    """Whether a live process has a lease of any job."""
    try:
        return Namespace(job).is_leased(lease)
    except MissingName:
        return False


def _inode_of(name: str) -> int | None:
    try:
        return os.stat(path_of(name)).st_ino
    except FileNotFoundError:
        return None


def _all_names() -> list[str]:
    try:
        return os.listdir(SHM_DIR)
    except OSError as error:
        raise explain(error, SHM_DIR, verb="list") from None


def _remove_if_dead(job: int, flags: int, *, wait: bool) -> int:
    """Remove a job's names unless a process holds the job. Returns how many names went."""
    with files.opened(job_file(job), flags) as fd, locks.locked(fd, _GUARD, wait=wait) as is_guarded:
        if not is_guarded or os.fstat(fd).st_nlink == 0 or Namespace(job).in_use():
            return 0
        return _remove_names(job)


def _remove_names(job: int) -> int:
    """The caller holds the job's guard."""
    belongs_to_job = re.compile(rf"(sem\.)?hccl-[a-z-]+-{job:08x}-")
    names = [name for name in _all_names() if belongs_to_job.match(name)]
    names.append(job_file(job))
    for name in names:
        files.unlink(name)
    return len(names)


def _close_in_child() -> None:
    """A forked child inherits the handles, but not their locks. It must not act as a process of the job."""
    for space in list(Namespace.instances):
        space.close()


os.register_at_fork(after_in_child=_close_in_child)
