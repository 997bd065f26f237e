"""Named recursive mutexes that survive their owner's death."""

from __future__ import annotations

import ctypes
import errno
import math
import os
import threading
import time
from typing import TypeVar

from emu.errors import AclCode, EmuError
from emu.ipc import libc
from emu.ipc.names import MUTEX, Uid
from emu.ipc.segment import Segment

MUTEX_BYTES = 64  # pthread_mutex_t is 40 bytes on x86-64 and 48 on AArch64
_RECURSIVE = _SHARED = _ROBUST = 1
_trylock = libc.quick.pthread_mutex_trylock
_unlock = libc.quick.pthread_mutex_unlock

M = TypeVar("M", bound="Mutex")


class Mutex:
    """A robust, process-shared pthread mutex at the start of a segment.

    When its holder dies, the next taker gets it. So what it guards must be usable after any single store.
    """

    size = MUTEX_BYTES

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._address = ctypes.c_void_p(segment.address)
        # Of this process's threads, one at a time waits in the kernel. The one that gets the mutex there then needs the
        # GIL before it can let go, and must not have to compete for that with all the others.
        self._contending = threading.Lock()

    @classmethod
    def create(cls: type[M], uid: Uid, *, lasting: bool = False) -> M:
        return cls.initialize(Segment.create(f"{MUTEX}{uid}", cls.size, lasting=lasting))

    @classmethod
    def open(cls: type[M], uid: Uid, *, lasting: bool = False) -> M:
        return cls(Segment.open(f"{MUTEX}{uid}", lasting=lasting))

    @classmethod
    def initialize(cls: type[M], segment: Segment) -> M:
        """Set a mutex up in the first ``MUTEX_BYTES`` of a segment that nobody else uses yet."""
        mutex = cls(segment)
        attributes = (ctypes.c_uint64 * 2)()
        _check(libc.quick.pthread_mutexattr_init(attributes))
        _check(libc.quick.pthread_mutexattr_settype(attributes, _RECURSIVE))
        _check(libc.quick.pthread_mutexattr_setpshared(attributes, _SHARED))
        _check(libc.quick.pthread_mutexattr_setrobust(attributes, _ROBUST))
        _check(libc.quick.pthread_mutex_init(mutex._address, attributes))
        return mutex

    def take(self, timeout: float = math.inf) -> bool:
        """Lock; false if another thread kept it for ``timeout`` seconds."""
        result = _trylock(self._address)
        if not result:
            return True
        if result == errno.EBUSY and timeout:
            result = self._wait(time.monotonic() + timeout)
        if result in (errno.EBUSY, errno.ETIMEDOUT):
            return False
        _check(libc.quick.pthread_mutex_consistent(self._address) if result == errno.EOWNERDEAD else result)
        return True

    def _wait(self, deadline: float) -> int:
        """The result of pthread_mutex_timedlock. That uses the wall clock and ignores signals, so we slice it."""
        result = errno.ETIMEDOUT
        if not self._contending.acquire(timeout=min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)):
            return result
        try:
            result = _trylock(self._address)
            while result in (errno.EBUSY, errno.ETIMEDOUT) and (left := deadline - time.monotonic()) > 0:
                until = libc.timespec_in(min(left, 0.2), time.CLOCK_REALTIME)
                result = libc.blocking.pthread_mutex_timedlock(self._address, until)
        finally:
            self._contending.release()
        return int(result)

    def give(self) -> None:
        if _unlock(self._address):
            raise EmuError(f"this thread does not hold {self.segment.name}", AclCode.RT_INTERNAL_ERROR)


def _check(result: int) -> None:
    if result:
        raise EmuError(f"a process-shared mutex failed: {os.strerror(result)}", AclCode.RT_INTERNAL_ERROR)
