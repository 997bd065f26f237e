"""Named semaphores."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import math
import os
import time
from collections.abc import Callable
from typing import Any

import posix_ipc

from emu.ipc import files, libc
from emu.ipc.lifetime import token_for
from emu.ipc.names import SEMAPHORE, MissingName, Uid, explain, explaining_posix_ipc

# We wait through libc, because posix_ipc times out on the wall clock and drops the exceptions of signal handlers.
# sem_clockwait came with glibc 2.30.
_clockwait = getattr(libc.blocking, "sem_clockwait", None)
_LONGEST_SLEEP = 3600.0


class Semaphore:
    """A counting semaphore, which any thread may use.

    It has no ``close``. It is closed when the last reference is dropped, so never under a thread that sleeps on it.
    """

    def __init__(self, uid: Uid, flags: int, value: int) -> None:
        self.uid = uid
        self.name = f"{SEMAPHORE}{uid}"
        with explaining_posix_ipc(self.name, exclusive=bool(flags)):
            self._semaphore = posix_ipc.Semaphore("/" + self.name, flags, files.MODE, value)
        self.post: Callable[[], None] = self._semaphore.release  # ``give``, without a Python frame
        # posix_ipc does not give out the semaphore's address, which our waits need.
        self._address = ctypes.c_void_p(libc.blocking.sem_open(b"/" + self.name.encode(), 0))
        code = ctypes.get_errno()
        self._token = token_for(_close, self._semaphore, self._address)
        if not self._address:
            if code == errno.ENOENT:
                raise MissingName(self.name)
            raise explain(OSError(code, os.strerror(code)), self.name)

    @classmethod
    def create(cls, uid: Uid, value: int = 0) -> Semaphore:
        return cls(uid, posix_ipc.O_CREX, value)

    @classmethod
    def open(cls, uid: Uid) -> Semaphore:
        return cls(uid, 0, 0)

    def give(self) -> None:
        self._semaphore.release()

    @property
    def value(self) -> int:
        return int(self._semaphore.value)

    def sleep(self, seconds: float) -> bool:
        """Take a token if one comes within ``seconds``. A signal ends the sleep early, and its handler runs."""
        if _clockwait:
            whole, nanoseconds = divmod(time.monotonic_ns() + int(seconds * 1e9), 1_000_000_000)
            return not _clockwait(self._address, time.CLOCK_MONOTONIC, libc.timespec(whole, nanoseconds))
        return not libc.blocking.sem_timedwait(self._address, libc.timespec_in(seconds, time.CLOCK_REALTIME))

    def sleep_until_posted(self) -> None:
        """Cheaper than ``sleep``, since the kernel sets no timer. A signal ends this sleep too."""
        try:  # noqa: SIM105 (suppress() would cost as much as is saved)
            self._semaphore.acquire()
        except posix_ipc.SignalError:
            pass

    def take(self, timeout: float = math.inf) -> bool:
        """Take a token; false if none came in ``timeout`` seconds."""
        deadline = time.monotonic() + timeout
        while not self.sleep(min(timeout, _LONGEST_SLEEP)):
            timeout = deadline - time.monotonic()
            if timeout <= 0:
                return False
        return True

    def unlink(self) -> None:
        files.unlink(f"sem.{self.name}")


class BinarySemaphore(Semaphore):
    """Holds at most one token: a give while it is set does nothing."""

    def give(self) -> None:
        with files.opened(f"sem.{self.name}") as fd:
            fcntl.flock(fd, fcntl.LOCK_EX)  # two givers must not both see 0
            try:
                if self.value == 0:
                    super().give()
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # closing would not be enough if another thread has forked meanwhile


def _close(semaphore: Any, address: ctypes.c_void_p) -> None:
    semaphore.close()
    if address:
        libc.blocking.sem_close(address)
