"""A short sleep until a shared word changes. One call wakes any number of sleepers, and none has to be known."""

import ctypes
import functools
import os
from collections.abc import Callable

from emu.ipc import libc

SYSCALL = {"x86_64": 202, "aarch64": 98}.get(os.uname().machine)
_WAIT_BITSET, _WAKE_BITSET = 9, 10
ALL = -1
# Without declared argument types, which would double the cost of a call. The kernel reads the numbers as 32 bits.
_syscall = ctypes.CDLL(None).syscall

Sleep = Callable[[int, bytes, None, int], object]


def sleep_on(address: int) -> Sleep:
    """Gives ``sleep(seen, deadline, None, bits)``, whose deadline is a timespec on the monotonic clock.

    That sleeps while the word holds ``seen``, and until a ``wake`` with any of ``bits``. It may return early.
    """
    if not SYSCALL:
        return lambda *_: libc.sched_yield()
    return functools.partial(_syscall, ctypes.c_long(SYSCALL), ctypes.c_void_p(address), _WAIT_BITSET)


def wake(address: int, bits: int = ALL) -> None:
    if SYSCALL:
        _syscall(ctypes.c_long(SYSCALL), ctypes.c_void_p(address), _WAKE_BITSET, 0x7FFFFFFF, None, None, bits)
