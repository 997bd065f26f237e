"""A job's names: who keeps them alive, and who removes them.

The job's own file, ``hccl-job-<id>``, is created first and removed last. Its bytes carry open-file-description locks,
which the kernel drops when a process dies, and which mean the same in every container that shares the file:

* ``_GATE``: held briefly to create, join or remove the job.
* ``_USERS``: shared by every process of the job. A job that nobody holds is dead.
* ``_SEATS + n``: held by the one process that sits in seat n.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import struct
import weakref
from collections.abc import Callable
from typing import ClassVar

from emu.errors import EmuError
from emu.ipc import files
from emu.ipc.names import EVIDENCE, JOB, SHM_DIR, MissingName, path_of

_GUARD, _USERS, _LEASES = 0, 1, 2
_FLOCK = struct.Struct("hhqqi4x")
# Evidence counts too: a thread can write some after its process has removed the job. The stub's prefixes do not,
# since the stub itself may be using them.
_SIGN_OF_A_JOB = re.compile(f"(?:{JOB}|{EVIDENCE})([0-9a-f]{{8}})(?:-.*)?")


def job_file(job: int) -> str:
    return f"{JOB}{job:08x}"


class Namespace:
    """An open job file. By itself it only observes; ``enter`` gives one that keeps the job alive."""

    _all: ClassVar[weakref.WeakSet[Namespace]] = weakref.WeakSet()

    def __init__(self, job: int, flags: int = 0) -> None:
        self.job = job
        self._fd = files.open_fd(job_file(job), flags)
        self.close = weakref.finalize(self, os.close, self._fd)
        self.close.atexit = False
        self._leases: set[int] = set()
        self._all.add(self)

    @classmethod
    def enter(cls, job: int, populate: Callable[[int], None] | None) -> Namespace:
        """Join a live job. If there is none, ``populate(fd)`` fills the file of a new one; None refuses instead."""
        while True:
            space = cls(job, os.O_CREAT if populate else 0)
            try:
                if space._enter(populate):
                    return space
            except BaseException:
                space.leave()
                raise
            space.close()

    def _enter(self, populate: Callable[[int], None] | None) -> bool:
        self._lock(_GUARD, fcntl.F_WRLCK, wait=True)
        status = os.fstat(self._fd)
        if status.st_nlink == 0:
            return False
        if not self.in_use():
            if status.st_size or populate is None:
                self._remove_names()
                return False
            populate(self._fd)
        self._lock(_USERS, fcntl.F_RDLCK)
        self._lock(_GUARD, fcntl.F_UNLCK)
        return True

    def leave(self) -> None:
        """Let go of the job, and remove its names if nobody else holds it."""
        if self.close.alive:
            self._lock(_USERS, fcntl.F_UNLCK)
            self.remove_if_dead(wait=True)
            self.close()

    def remove_if_dead(self, *, wait: bool = False) -> int:
        """Returns how many names went."""
        if not self._lock(_GUARD, fcntl.F_WRLCK, wait=wait):
            return 0
        try:
            return 0 if self.in_use() or os.fstat(self._fd).st_nlink == 0 else self._remove_names()
        finally:
            self._lock(_GUARD, fcntl.F_UNLCK)

    def in_use(self) -> bool:
        """Whether anyone else holds the job."""
        return self._held(_USERS)

    def take_lease(self, lease: int) -> bool:
        taken = self._lock(_LEASES + lease, fcntl.F_WRLCK)
        if taken:
            self._leases.add(lease)
        return taken

    def is_leased(self, lease: int) -> bool:
        return lease in self._leases or self._held(_LEASES + lease)

    def _lock(self, byte: int, kind: int, *, wait: bool = False) -> bool:
        command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
        try:
            fcntl.fcntl(self._fd, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
        except BlockingIOError:
            return False
        return True

    def _held(self, byte: int) -> bool:
        answer = fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

    def _remove_names(self) -> int:
        ours = re.compile(rf"(sem\.)?hccl-[a-z-]+-{self.job:08x}-")
        names = [name for name in os.listdir(SHM_DIR) if ours.match(name)]
        for name in (*names, job_file(self.job)):
            files.unlink(name)
        return len(names) + 1


def jobs() -> list[int]:
    """The ids of this user's jobs, live or dead."""
    found = set()
    for name in os.listdir(SHM_DIR):
        if (match := _SIGN_OF_A_JOB.fullmatch(name)) and int(match[1], 16) not in found:
            with contextlib.suppress(FileNotFoundError):
                if os.lstat(path_of(name)).st_uid == os.geteuid():
                    found.add(int(match[1], 16))
    return sorted(found)


def sweep() -> dict[int, int]:
    """Remove what this user's dead jobs left. Returns the number of names removed, by job."""
    removed = {}
    for job in jobs():
        with contextlib.suppress(EmuError), contextlib.closing(Namespace(job, os.O_CREAT)) as space:
            if count := space.remove_if_dead():
                removed[job] = count
    return removed


def is_leased(job: int, lease: int) -> bool:
    """Whether a live process sits in a seat of any job."""
    try:
        with contextlib.closing(Namespace(job)) as space:
            return space.is_leased(lease)
    except MissingName:
        return False


def _close_in_child() -> None:
    # A forked child shares the open files, and would keep its parent looking alive.
    for space in list(Namespace._all):
        space.close()


os.register_at_fork(after_in_child=_close_in_child)
