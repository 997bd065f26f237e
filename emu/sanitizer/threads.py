"""Records in the sync trace the order that starting and joining a ``threading.Thread`` gives."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable

from emu.core.safepoints import api_call
from emu.evidence.sync_trace import ONCE, SyncTrace
from emu.stream.worker import EmulatorThread

_watched: weakref.ref[SyncTrace] | None = None


def watch_threads(sync_trace: SyncTrace) -> None:
    """Record this process's starts and joins in ``sync_trace``, in place of any earlier one."""
    global _watched
    wrap_thread_methods()
    _watched = weakref.ref(sync_trace)


def _stop_watching() -> None:
    global _watched
    _watched = None


def _watched_trace() -> SyncTrace | None:
    reference = _watched
    return reference() if reference else None


@functools.cache
def wrap_thread_methods() -> None:
    """Replace ``Thread.start`` and ``Thread.join``, for which Python has no hook.

    The launcher calls this before it forks the ranks, because a join can begin before the joined thread makes the
    rank's first call. If two threads get here at once, the methods may be wrapped twice, which does no harm.
    """
    start = threading.Thread.start
    join = threading.Thread.join

    @functools.wraps(start)
    def traced_start(thread: threading.Thread) -> None:
        sync_trace = _watched_trace()
        if sync_trace and not isinstance(thread, EmulatorThread) and thread.ident is None:
            _start_after_this_thread(thread, start, sync_trace)
        else:
            start(thread)

    @functools.wraps(join)
    def traced_join(thread: threading.Thread, timeout: float | None = None) -> None:
        join(thread, timeout)
        sync_trace = _watched_trace()
        if sync_trace and not thread.is_alive() and (actor := sync_trace.hosts.get(thread)) is not None:
            api_call(sync_trace.join)(actor)

    threading.Thread.start = traced_start  # type: ignore[method-assign, assignment]
    threading.Thread.join = traced_join  # type: ignore[method-assign, assignment]
    os.register_at_fork(after_in_child=_stop_watching)  # a child would write its copy of the rank's records again


def _start_after_this_thread(
    thread: threading.Thread, start: Callable[[threading.Thread], None], sync_trace: SyncTrace
) -> None:
    """Start a thread that first acquires what the caller has done so far, and then runs its own ``run``."""
    attributes = vars(thread)
    had_own_run = "run" in attributes
    run = thread.run
    key = api_call(sync_trace.hand_over)()

    def traced_run() -> None:
        # Undo the replacement, or the thread and its arguments would stay alive in a reference cycle.
        if had_own_run:
            attributes["run"] = run
        else:
            attributes.pop("run", None)
        api_call(sync_trace.acquire)(key, ONCE)
        run()

    attributes["run"] = traced_run
    start(thread)
