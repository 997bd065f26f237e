"""``ASCEND_LAUNCH_BLOCKING=1``: a call returns when its task has run, and raises that task's error."""

from __future__ import annotations

import math

from emu.core import safepoints
from emu.evidence.wait_table import DONE, ENQUEUED, WaitKind
from emu.ipc.libc import getenv
from emu.ipc.semaphore import Semaphore
from emu.stream.executor import StreamExecutor
from emu.stream.progress import StreamWait

_PATIENCE_NS = 1_000_000_000


class LaunchBlocking:
    """A rank's setting, read at its first submit. Any thread may use it.

    A stream may be waiting for something that the caller enqueues next, such as the same collective on another device.
    Blocking must not turn that into a deadlock, so a call returns after all once its stream has waited for a second.
    """

    def __init__(self) -> None:
        self.is_on = getenv("ASCEND_LAUNCH_BLOCKING") == "1"
        self._impatient_sites: set[int] = set()  # where that has happened; a loop should not lose a second each time

    def finish(self, executor: StreamExecutor, site: int) -> None:
        """--check is not told of this wait, so it still finds the races that blocking hides."""
        if safepoints.is_our_thread():
            return
        wait = _LaunchWait(executor, site, 0 if site in self._impatient_sites else _PATIENCE_NS)
        executor.rank_context.block(wait)
        safepoints.note_wait()
        if wait.has_given_up:
            self._impatient_sites.add(site)
        executor.raise_error()


class _LaunchWait(StreamWait):
    """Its ``target`` stays 0, so it is tried again and again, and no proof counts it as blocked."""

    has_given_up = False
    retry = 0.02  # seconds; the worker wakes it too

    def __init__(self, executor: StreamExecutor, site: int, patience_ns: int) -> None:
        super().__init__(executor, WaitKind.STREAM, executor.counts[ENQUEUED], site, math.inf)
        self._patience_ns = patience_ns

    def attempt(self, semaphore: Semaphore) -> bool:
        executor = self._executor
        executor.sleepers[semaphore] = self._count  # before the check, or the worker could finish unseen in between
        is_done = executor.counts[DONE] >= self._count
        self.has_given_up = not is_done and self._is_stalled(self._patience_ns)
        if is_done or self.has_given_up:
            executor.sleepers.pop(semaphore, None)
        return is_done or self.has_given_up
