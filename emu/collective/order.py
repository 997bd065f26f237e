"""Keeping calls in the order of their issue when they go to different streams."""

from __future__ import annotations

import math

from emu.evidence.sync_trace import Journal
from emu.evidence.wait_table import ENQUEUED, WaitKind
from emu.job.task_types import TaskType
from emu.stream.executor import Engine
from emu.stream.progress import Progress
from emu.stream.tasks import Task


class Order:
    def __init__(self) -> None:
        self.engine: Engine | None = None
        self._count = 0

    def follow(self, engine: Engine, site: int) -> None:
        """Before a call: have ``engine`` wait for the previous one, if another stream has that."""
        previous = self.engine
        if previous is not engine and previous is not None and (engine.member.journal or not previous.is_drained):
            engine.push(_After(Progress(previous, WaitKind.ORDER, self._count, site, math.inf)), site)

    def mark(self, engine: Engine) -> None:
        """After a call's last task."""
        self.engine, self._count = engine, engine.counts[ENQUEUED]

    def finish(self, site: int) -> None:
        """Block until the last call is done."""
        if self.engine and not self.engine.is_drained:
            self.engine.member.block(Progress(self.engine, WaitKind.STREAM, self._count, site, math.inf))
        if self.engine:
            self.engine.note_done()


class _After(Task):
    type = TaskType.WAIT

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def run(self, engine: Engine) -> None:
        engine.member.block(self._progress)

    def after(self, journal: Journal) -> None:
        with journal.inner():  # hardware gives the program no such order
            self._progress._engine.note_done()
