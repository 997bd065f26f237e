"""Shared-memory objects used as plain files.

Observers read this way instead of mapping: a read of a hole allocates nothing, and cannot raise SIGBUS.

No descriptor stays open between calls, because the program may close every descriptor and reuse the numbers.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
from collections.abc import Callable, Iterator
from ctypes import c_int, c_long, c_size_t, c_ssize_t, c_void_p
from typing import IO, TypeVar

import posix_ipc

from emu.ipc.names import explain, explaining_posix_ipc, path_of

MODE = 0o600

T = TypeVar("T")

# Unlike the functions of ``os``, these keep the GIL. Our background threads open files at any moment. If they gave the
# GIL up with a file open, the program would have milliseconds in which to close that descriptor and reuse its number.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.pread.argtypes = _libc.pwrite.argtypes = [c_int, c_void_p, c_size_t, c_long]
_libc.pread.restype = _libc.pwrite.restype = c_ssize_t
_libc.lseek.argtypes = [c_int, c_long, c_int]
_libc.lseek.restype = c_long


def open_fd(name: str, flags: int = 0) -> int:
    """Open a shared-memory object. Without ``os.O_CREAT``, a missing name is an error."""
    with explaining_posix_ipc(name, exclusive=bool(flags & os.O_EXCL)):
        return int(posix_ipc.SharedMemory("/" + name, flags, MODE).fd)


@contextlib.contextmanager
def opened(name: str, flags: int = 0) -> Iterator[int]:
    fd = open_fd(name, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def use_briefly(name: str, flags: int, action: Callable[[int], T]) -> T:
    """Open an object, call ``action(fd)`` and close the object, all without giving up the GIL. Raises ``OSError``."""
    path = path_of(name).encode()
    while True:
        fd = _checked(_libc.open(path, flags | os.O_CLOEXEC | os.O_NOFOLLOW, MODE))
        try:
            return action(fd)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            fd = -1  # another thread is closing every descriptor, and has closed this one
        finally:
            _libc.close(fd)


def control(fd: int, command: int, argument: bytes) -> bytes:
    """``fcntl.fcntl`` for a command that cannot block, without giving up the GIL."""
    buffer = bytearray(argument)
    _checked(_libc.fcntl(fd, command, _pointer_to(buffer)))
    return bytes(buffer)


def read(name: str, offset: int = 0, size: int | None = None) -> bytes:
    """Up to ``size`` bytes (default: all) from ``offset``; nothing if the name is gone."""

    def read_from(fd: int) -> bytes:
        wanted = size
        if wanted is None:
            wanted = max(0, _checked(_libc.lseek(fd, 0, os.SEEK_END)) - offset)
        if wanted == 0:
            return b""
        buffer = bytearray(wanted)
        count = _checked(_libc.pread(fd, _pointer_to(buffer), wanted, offset))
        return bytes(memoryview(buffer)[:count])

    try:
        return use_briefly(name, os.O_RDONLY, read_from)
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise explain(error, name, verb="read") from None


def write(name: str, data: bytes, offset: int | None = None) -> None:
    """Write at ``offset``, or append in one piece, creating the object if need be."""

    def write_to(fd: int) -> None:
        if _checked(_libc.pwrite(fd, bytes(data), len(data), offset or 0)) < len(data):
            raise OSError(errno.ENOSPC, "short write")

    flags = os.O_WRONLY | os.O_CREAT
    if offset is None:
        flags |= os.O_APPEND
    try:
        use_briefly(name, flags, write_to)
    except OSError as error:
        raise explain(error, f"{len(data)} bytes in {name}") from None


def path_for_others(file: IO[bytes]) -> str:
    """Where other processes can open a nameless temporary file, for as long as this process has it open."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def truncate(name: str, size: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.truncate(path_of(name), size)


def unlink(name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path_of(name))


def _pointer_to(buffer: bytearray) -> object:
    """A ctypes array would do, but ctypes makes a new class for each length."""
    return ctypes.byref(ctypes.c_char.from_buffer(buffer))


def _checked(result: int) -> int:
    """The result of a libc call, unless the call failed."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
