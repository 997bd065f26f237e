"""``--check``: getting tasks and threads into the journal."""

from __future__ import annotations

import functools
import threading
import weakref

from emu.evidence.sync_trace import ACQUIRE, JOIN, ONCE, Journal
from emu.stream.executor import Engine
from emu.stream.tasks import Task, Wrapper
from emu.stream.worker import EmulatorThread


class Journaled(Wrapper):
    """Made at enqueue. The task comes after whatever its enqueuer has done so far."""

    def __init__(self, task: Task, engine: Engine, journal: Journal) -> None:
        super().__init__(task)
        self._journal = journal
        self._after = None
        if engine.has_heard != (journal.actor, journal.thread.version):
            self._after = journal.hand_over()
        self._heard = (journal.actor, journal.thread.version)

    def accept(self, engine: Engine) -> None:
        super().accept(engine)
        engine.has_heard = self._heard

    def run(self, engine: Engine) -> int | None:
        self._begin()
        self.task.before(self._journal)
        ordinal = self.task.run(engine)
        self.task.after(self._journal)
        return ordinal

    def discard(self) -> None:
        self._begin()
        super().discard()

    def _begin(self) -> None:
        if self._after:
            self._journal.add(ACQUIRE, self._after, ONCE)


_watched: list[weakref.ref[Journal]] = []


def watch_threads(journal: Journal) -> None:
    wrap_thread_methods()
    _watched[:] = [weakref.ref(journal)]


def _journal() -> Journal | None:
    return _watched[0]() if _watched else None


@functools.cache
def wrap_thread_methods() -> None:
    """Python has no hook for a thread's start and join. The launcher calls this too: a join can begin before its
    thread makes the rank's first call."""
    start, join = threading.Thread.start, threading.Thread.join

    @functools.wraps(start)
    def noting_start(thread: threading.Thread) -> None:
        journal = _journal()
        if journal and not isinstance(thread, EmulatorThread) and thread.ident is None:
            run, key = thread.run, journal.hand_over()

            def noting_run() -> None:
                del vars(thread)["run"]
                journal.add(ACQUIRE, key, ONCE)
                run()

            vars(thread)["run"] = noting_run
        start(thread)

    @functools.wraps(join)
    def noting_join(thread: threading.Thread, timeout: float | None = None) -> None:
        join(thread, timeout)
        if (journal := _journal()) and thread in journal.hosts and not thread.is_alive():
            journal.add(JOIN, journal.hosts[thread])

    threading.Thread.start, threading.Thread.join = noting_start, noting_join  # type: ignore[method-assign, assignment]
