"""``--check``: getting tasks and threads into the journal."""

from __future__ import annotations

import functools
import threading
import weakref

from emu.evidence.sync_trace import ONCE, SyncTrace
from emu.stream.worker import EmulatorThread

_watched: list[weakref.ref[SyncTrace]] = []


def watch_threads(sync_trace: SyncTrace) -> None:
    wrap_thread_methods()
    _watched[:] = [weakref.ref(sync_trace)]


def _sync_trace() -> SyncTrace | None:
    return _watched[0]() if _watched else None


@functools.cache
def wrap_thread_methods() -> None:
    """Python has no hook for a thread's start and join. The launcher calls this too: a join can begin before its
    thread makes the rank's first call."""
    start, join = threading.Thread.start, threading.Thread.join

    @functools.wraps(start)
    def noting_start(thread: threading.Thread) -> None:
        sync_trace = _sync_trace()
        if sync_trace and not isinstance(thread, EmulatorThread) and thread.ident is None:
            run, key = thread.run, sync_trace.hand_over()

            def noting_run() -> None:
                del vars(thread)["run"]
                sync_trace.acquire(key, ONCE)
                run()

            vars(thread)["run"] = noting_run
        start(thread)

    @functools.wraps(join)
    def noting_join(thread: threading.Thread, timeout: float | None = None) -> None:
        join(thread, timeout)
        if (sync_trace := _sync_trace()) and thread in sync_trace.hosts and not thread.is_alive():
            sync_trace.join(sync_trace.hosts[thread])

    threading.Thread.start, threading.Thread.join = noting_start, noting_join  # type: ignore[method-assign, assignment]
