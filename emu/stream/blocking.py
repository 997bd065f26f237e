"""``ASCEND_LAUNCH_BLOCKING=1``: a call returns when its task has run, and raises that task's error."""

from __future__ import annotations

from emu.core import safepoints
from emu.ipc.libc import getenv
from emu.stream.executor import StreamExecutor
from emu.stream.progress import LaunchWait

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
        wait = LaunchWait(executor, site, 0 if site in self._impatient_sites else _PATIENCE_NS)
        executor.rank_context.block(wait)
        safepoints.note_wait()
        if wait.has_given_up:
            self._impatient_sites.add(site)
        executor.raise_error()
