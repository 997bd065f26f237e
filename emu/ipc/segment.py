"""Named, reference-counted shared memory.

The kernel keeps the count. Each user takes a shared ``flock`` and maps the file; the mapping keeps the lock alive
after the descriptor is closed, and until the process unmaps or dies. Whoever can then lock it exclusively was the
last user, and removes the name. So a segment costs no descriptor, and a killed user leaves no count behind.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os

from emu.errors import EmuError
from emu.ipc import files, libc
from emu.ipc.lifetime import token_for
from emu.ipc.names import MissingName, explain

PAGE = mmap.PAGESIZE
HUGE_PAGE = PAGE * (PAGE // 8)  # what one page table maps
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Segment:
    """A mapping, released once this object and every view of ``bytes`` or ``words`` are dropped.

    Touch only what was reserved: on a full ``/dev/shm`` any other page raises SIGBUS.
    """

    def __init__(self, name: str, fd: int, *, lasting: bool) -> None:
        self.name = name
        self.size = os.fstat(fd).st_size
        self.address = address = _map(fd, self.size)
        memory = (ctypes.c_char * self.size).from_address(address)
        self._names = [] if lasting else [name]
        vars(memory)["token"] = token_for(_release, address, self.size, self._names)  # every view holds ``memory``
        self.bytes = memoryview(memory).cast("B")
        self.words = self.bytes[: self.size // 8 * 8].cast("Q")

    @classmethod
    def create(cls, name: str, size: int, *, reserve: int | None = None, lasting: bool = False) -> Segment:
        """Make a zero-filled segment, backed for its first ``reserve`` bytes (default: all).

        A ``lasting`` one keeps its name after its last user, until the job is swept.
        """
        with files.opened(name, os.O_CREAT | os.O_EXCL) as fd:
            try:
                fcntl.flock(fd, fcntl.LOCK_SH)
                if reserve != 0:
                    os.posix_fallocate(fd, 0, reserve or size)
                os.ftruncate(fd, size)
                return cls(name, fd, lasting=lasting)
            except OSError as error:
                files.unlink(name)
                raise explain(error, name) from None

    @classmethod
    def open(cls, name: str, *, lasting: bool = False) -> Segment:
        with files.opened(name) as fd:
            try:
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                status = os.fstat(fd)
                if status.st_nlink == 0 or status.st_size == 0:
                    raise MissingName(name)
                return cls(name, fd, lasting=lasting)
            except BlockingIOError:  # its last user is removing it
                raise MissingName(name) from None
            except OSError as error:
                raise explain(error, name) from None

    def reserve(self, offset: int, size: int, *, unused: bool = False) -> None:
        """Back a range with memory; one that is ``unused`` so far, with huge pages where the kernel has some."""
        with files.opened(self.name) as fd:
            try:
                space = os.fstatvfs(fd)
                if space.f_blocks and size > space.f_bavail * space.f_frsize + 2 * PAGE:
                    raise OSError(errno.ENOSPC, "")  # at once, and without starving others on the way
                if unused:
                    self._try_huge_pages(fd, offset, size)
                os.posix_fallocate(fd, offset, size)
            except OSError as error:
                if unused:
                    self.release(offset, size)
                raise explain(error, f"{size} bytes of shared memory") from None

    def _try_huge_pages(self, fd: int, offset: int, size: int) -> None:
        """They are quicker to stream through. Before Linux 6.1, the request does nothing."""
        starts = range(round_up(offset, HUGE_PAGE), offset + size - HUGE_PAGE + 1, HUGE_PAGE)
        for start in starts:
            os.posix_fallocate(fd, start, PAGE)  # the kernel wants one page to be there
        if starts:
            libc.blocking.madvise(self.address + starts[0], len(starts) * HUGE_PAGE, _MADV_COLLAPSE)

    def release(self, offset: int, size: int) -> None:
        """Give back the pages that lie wholly inside a range."""
        start, end = round_up(offset, PAGE), (offset + size) // PAGE * PAGE
        if start < end:
            libc.blocking.madvise(self.address + start, end - start, mmap.MADV_REMOVE)

    def on_last_close(self, file: str) -> None:
        """Remove another name along with this one. Every user must ask, since any of them may be the last."""
        self._names.append(file)

    def unlink(self) -> None:
        """Remove the name now. Mappings stay valid."""
        files.unlink(self.name)


def _map(fd: int, size: int) -> int:
    """A segment that is large enough for huge pages starts where one can."""
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    if size < 2 * HUGE_PAGE:
        return _mmap(None, size, protection, mmap.MAP_SHARED, fd)
    size = round_up(size, PAGE)
    room = _mmap(None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    address = round_up(room, HUGE_PAGE)
    libc.blocking.munmap(room, address - room)
    libc.blocking.munmap(address + size, room + HUGE_PAGE - address)
    return _mmap(address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, fd)


def _mmap(at: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    address: int = libc.blocking.mmap(at, size, protection, flags, fd, 0)
    if address == libc.MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return address


def _release(address: int, size: int, names: list[str]) -> None:
    libc.blocking.munmap(address, size)
    if names:
        with contextlib.suppress(EmuError, BlockingIOError), files.opened(names[0]) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for name in names:
                files.unlink(name)
