"""The threads of a rank that runs compiled code. Python does not know them, so the kernel is asked."""

import bisect
import os
import re
import threading
from collections.abc import Collection
from typing import NamedTuple

from emu.ipc import futex
from emu.memory import host

_SHARED_FUTEX_WAITS = (0, 9, 9 | 256)  # FUTEX_WAIT; FUTEX_WAIT_BITSET, on either clock
_HELPERS = re.compile(r"/lib(pmix|open-pal|open-rte|(scipy_)?openblas(64_|p)?)[-.][^/]*$")
_SYSTEM = re.compile(r"/(libc|libpthread|ld|libevent(_core|_pthreads)?)[-.][^/]*$")
_DEEPEST_HELPER_STACK = 1 << 20


class Caller(NamedTuple):
    tid: int
    address: str  # of its last call


class NativeProgram:
    """What the C libraries have told of this process."""

    is_compiled = False  # it has loaded them, so any thread may call the emulator
    embeds_python = False
    callers: dict[int, Caller] = {}  # by threading.get_ident()  # noqa: RUF012 (there is one process)


def free_threads(in_python: Collection[int]) -> dict[int, str]:
    """Threads outside Python that may yet call the emulator: the place of each one's last call, by its kernel id.

    ``in_python`` are the idents of the threads that are running Python code, or blocked in it.
    """
    tids, callers = _tids(), NativeProgram.callers.copy()
    known = {thread.native_id for thread in threading.enumerate() if thread.ident in in_python}
    known |= {caller.tid for ident, caller in callers.items() if ident in in_python}
    if not NativeProgram.embeds_python:
        known.add(os.getpid())
    free = {tid for tid in tids - known if not _is_passive(tid, tids)}
    free |= _tids() - tids  # a thread may have started another, and then begun to join a third
    addresses = dict(callers.values())
    return {tid: addresses.get(tid, "") for tid in sorted(free)}


def _tids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def _is_passive(tid: int, tids: set[int]) -> bool:
    """Whether it is in ``pthread_join``, or is a library's own, which runs none of the program's code."""
    try:
        with open(f"/proc/self/task/{tid}/syscall") as file:
            number, *words = file.read().split()
        if len(words) < 8:  # running
            return False
        _, operation, value, timeout, _, _, stack, _ = (int(word, 16) for word in words)
        if (
            number == str(futex.SYSCALL) and operation in _SHARED_FUTEX_WAITS
        ):  # a join waits while a word holds the other's id
            return value in tids and not timeout
        return _is_helper(stack)
    except (OSError, ValueError, host.BadAddress):
        return False


def _is_helper(stack: int) -> bool:
    """Whether its stack leads back into MPI or BLAS and nowhere else. Stale words can only make that false."""
    with open("/proc/self/maps", errors="replace") as file:
        rows = [line.split(None, 5) for line in file]
    starts, ends = zip(*([int(edge, 16) for edge in row[0].split("-")] for row in rows), strict=True)
    code = {index: row[-1].strip() for index, row in enumerate(rows) if "x" in row[1]}
    depth = ends[bisect.bisect(starts, stack) - 1] - stack
    if not (any(map(_HELPERS.search, code.values())) and 0 < depth < _DEEPEST_HELPER_STACK):
        return False
    words = set(memoryview(host.read(stack, depth // 8 * 8)).cast("Q"))
    owners = {code[at] for word in words if (at := bisect.bisect(starts, word) - 1) in code and word < ends[at]}
    return any(map(_HELPERS.search, owners)) and all(_HELPERS.search(each) or _SYSTEM.search(each) for each in owners)
