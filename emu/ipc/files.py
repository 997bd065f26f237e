"""Shared-memory objects used as plain files.

Observers read this way instead of mapping: a read of a hole allocates nothing, and cannot raise SIGBUS.
No descriptor stays open between calls.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import IO

import posix_ipc

from emu.ipc.names import MissingName, explain, path_of

MODE = 0o600


def open_fd(name: str, flags: int = 0) -> int:
    """Open a shared-memory object. Without ``os.O_CREAT``, a missing name is an error."""
    try:
        return int(posix_ipc.SharedMemory("/" + name, flags, MODE).fd)
    except posix_ipc.ExistentialError:
        if flags & os.O_EXCL:
            raise explain(OSError(errno.EEXIST, "the name is taken"), name) from None
        raise MissingName(name) from None
    except posix_ipc.PermissionsError:
        raise explain(OSError(errno.EACCES, "permission denied; it belongs to another user"), name) from None
    except OSError as error:
        raise explain(error, name) from None


@contextlib.contextmanager
def opened(name: str, flags: int = 0) -> Iterator[int]:
    fd = open_fd(name, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def read(name: str, offset: int = 0, size: int | None = None) -> bytes:
    """Up to ``size`` bytes (default: all) from ``offset``; nothing if the name is gone."""
    try:
        fd = os.open(path_of(name), os.O_RDONLY)
    except FileNotFoundError:
        return b""
    try:
        return os.pread(fd, max(0, os.fstat(fd).st_size - offset) if size is None else size, offset)
    finally:
        os.close(fd)


def write(name: str, data: bytes, offset: int | None = None) -> None:
    """Write at ``offset``, or append in one piece, creating the object if need be."""
    try:
        fd = os.open(path_of(name), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_APPEND * (offset is None), MODE)
        try:
            if os.pwrite(fd, data, offset or 0) < len(data):
                raise OSError(errno.ENOSPC, "short write")
        finally:
            os.close(fd)
    except OSError as error:
        raise explain(error, f"{len(data)} bytes in {name}") from None


def path_for_others(file: IO[bytes]) -> str:
    """Where other processes can open a nameless temporary file, for as long as this one has it open."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def truncate(name: str, size: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.truncate(path_of(name), size)


def unlink(name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path_of(name))
