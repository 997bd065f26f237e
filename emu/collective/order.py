"""Keeping calls in the order of their issue when they go to different streams."""

from __future__ import annotations

import math

from emu.evidence.sync_trace import SyncTrace
from emu.evidence.wait_table import ENQUEUED, WaitKind
from emu.job.task_types import TaskType
from emu.stream.executor import StreamExecutor
from emu.stream.progress import StreamWait
from emu.stream.tasks import Task


class Order:
    def __init__(self) -> None:
        self.executor: StreamExecutor | None = None
        self._count = 0

    def follow(self, executor: StreamExecutor, site: int) -> None:
        """Before a call: have ``engine`` wait for the previous one, if another stream has that."""
        previous = self.executor
        if (
            previous is not executor
            and previous is not None
            and (executor.rank_context.sync_trace or not previous.is_drained)
        ):
            executor.push(_After(StreamWait(previous, WaitKind.ORDER, self._count, site, math.inf)), site)

    def mark(self, executor: StreamExecutor) -> None:
        """After a call's last task."""
        self.executor, self._count = executor, executor.counts[ENQUEUED]

    def finish(self, site: int) -> None:
        """Block until the last call is done."""
        if self.executor and not self.executor.is_drained:
            self.executor.rank_context.block(StreamWait(self.executor, WaitKind.STREAM, self._count, site, math.inf))
        if self.executor:
            self.executor.note_done()


class _After(Task):
    type = TaskType.WAIT

    def __init__(self, progress: StreamWait) -> None:
        self._progress = progress

    def run(self, executor: StreamExecutor) -> None:
        executor.rank_context.block(self._progress)

    def after(self, sync_trace: SyncTrace) -> None:
        with sync_trace.inner():  # hardware gives the program no such order
            self._progress.executor.note_done()
