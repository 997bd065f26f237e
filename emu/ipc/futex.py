"""A short sleep until a shared word changes. One call wakes any number of sleepers, and none has to be known."""

import ctypes
import os
import time
from ctypes import c_int, c_long, c_uint, c_void_p

from emu.ipc import libc

SYSCALL = {"x86_64": 202, "aarch64": 98}.get(os.uname().machine)
_WAIT_BITSET, _WAKE_BITSET = 9, 10
ALL = 0xFFFFFFFF
_futex = ctypes.CFUNCTYPE(c_long, c_long, c_void_p, c_int, c_uint, c_void_p, c_void_p, c_uint)(
    ("syscall", libc.blocking)
)


def sleep(address: int, seen: int, seconds: float, bits: int) -> None:
    """While the word holds ``seen``, and until a ``wake`` with any of ``bits``. It may return early."""
    if SYSCALL:
        _futex(SYSCALL, address, _WAIT_BITSET, seen, libc.timespec_in(seconds, time.CLOCK_MONOTONIC), None, bits)
    else:
        libc.sched_yield()


def wake(address: int, bits: int = ALL) -> None:
    if SYSCALL:
        _futex(SYSCALL, address, _WAKE_BITSET, 0x7FFFFFFF, None, None, bits)
