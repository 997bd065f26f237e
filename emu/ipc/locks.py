"""Locks on single bytes of a shared-memory object, which the kernel drops when their process dies.

They are open-file-description locks, which mean the same in every container that shares the object. Such a lock lasts
for as long as anything refers to the open file: a descriptor, or a mapping. We keep only a mapping, so the program
cannot drop the lock by closing descriptors, and we keep that mapping from forked children, so that a child cannot
make its dead parent look alive.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct
import threading
from collections.abc import Iterator

from emu.ipc import files, libc

# Linux's numbers, on every architecture. Some builds of Python, such as conda-forge's, do not have them in ``fcntl``.
_F_OFD_GETLK = 36
_F_OFD_SETLK = 37
_F_OFD_SETLKW = 38
_PROT_NONE = 0
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid

# Held while a lock that is being taken still has a descriptor, which a child forked by another thread would inherit.
_no_fork = threading.RLock()
os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release)


class HeldLock:
    """A lock that this process holds until ``release``, or until it ends. Any one thread may release it, once."""

    def __init__(self, fd: int) -> None:
        """Keep the locks of ``fd`` alive after ``fd`` is closed."""
        self._pid = os.getpid()
        self._address = libc.blocking.mmap(None, mmap.PAGESIZE, _PROT_NONE, mmap.MAP_SHARED, fd, 0)
        if self._address == libc.MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        libc.blocking.madvise(self._address, mmap.PAGESIZE, mmap.MADV_DONTFORK)

    def release(self) -> None:
        if self._pid == os.getpid():  # a forked child may have mapped something else at the address
            libc.blocking.munmap(self._address, mmap.PAGESIZE)


def try_lock(name: str, byte: int, *, shared: bool = False) -> HeldLock | None:
    """Lock a byte of an object, which is created if need be. None if another lock is in the way. Raises ``OSError``."""

    def lock_and_map(fd: int) -> HeldLock:
        files.control(fd, _F_OFD_SETLK, _request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, byte))
        return HeldLock(fd)

    try:
        with _no_fork:
            return files.use_briefly(name, os.O_RDWR | os.O_CREAT, lock_and_map)
    except BlockingIOError:
        return None


def share(fd: int, byte: int) -> None:
    """Take a shared lock, which lasts until every copy of the descriptor is closed."""
    fcntl.fcntl(fd, _F_OFD_SETLK, _request(fcntl.F_RDLCK, byte))


def is_locked(name: str, byte: int) -> bool:
    """Whether any process, this one included, has a lock on a byte of an object. Raises ``OSError``."""
    request = _request(fcntl.F_WRLCK, byte)
    answer = files.use_briefly(name, os.O_RDONLY, lambda fd: files.control(fd, _F_OFD_GETLK, request))
    kind: int = _FLOCK.unpack(answer)[0]
    return kind != fcntl.F_UNLCK


@contextlib.contextmanager
def locked(fd: int, byte: int, *, wait: bool) -> Iterator[bool]:
    """Lock a byte of an open file for the length of the block. Yields whether that succeeded."""
    try:
        fcntl.fcntl(fd, _F_OFD_SETLKW if wait else _F_OFD_SETLK, _request(fcntl.F_WRLCK, byte))
        is_ours = True
    except BlockingIOError:
        is_ours = False
    try:
        yield is_ours
    finally:
        # Closing would not be enough if another thread has forked meanwhile.
        fcntl.fcntl(fd, _F_OFD_SETLK, _request(fcntl.F_UNLCK, byte))


def _request(kind: int, byte: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)
