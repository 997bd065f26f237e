"""The thread that speaks for a rank while the program's own threads are blocked or busy."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Collection

from emu.core.rank_context import RankContext
from emu.errors import EmuError
from emu.evidence.wait_table import WaitTableCopy
from emu.hang import native
from emu.hang.handler import publish, turn_to_diagnose
from emu.hang.stacks import current_frames, free_threads, publish_stacks
from emu.hang.watchdog import Watchdog
from emu.ipc.semaphore import Semaphore
from emu.job.job import Row, Shared
from emu.stream.worker import STOP_COUNTER, Worker


class RankAgent(Worker):
    """When rung, it counts the threads and lists their stacks. Without a launcher, it also watches the job.

    ``bystanders`` are threads that are known never to use this rank.
    """

    def __init__(self, rank_context: RankContext, bystanders: Collection[int] = ()) -> None:
        super().__init__()
        self._rank_context = rank_context
        self._bystanders = bystanders
        self._wait_table_name = rank_context.job.file(f"waits-{rank_context.rank}")
        self._semaphore = Semaphore.create(rank_context.new_uid())
        self._watchdog: Watchdog | None = None
        self.start("emu monitor")
        rank_context.row[Row.AGENT] = self._semaphore.uid.serial

    def pre_start(self) -> None:
        job = self._rank_context.job
        if not job.launcher_pid:
            self.interval = 0.1 + job.size / 500
        else:  # the kernel ends the launcher's own children with it, but their children have to look
            self.interval = 60 if job.launcher_pid == os.getppid() else 0.5

    def handler(self) -> None:
        job = self._rank_context.job
        while self.interval:
            self._nap(self.interval)
            if not job.launcher_pid:
                self._watch()
            elif not job.launcher_is_alive():
                os.kill(os.getpid(), signal.SIGKILL)

    def pre_stop(self) -> None:
        self.interval = 0
        self._semaphore.give()

    def end(self) -> None:
        self.stop(100 * STOP_COUNTER)

    def _nap(self, seconds: float) -> None:
        if self._semaphore.take(seconds) and self.interval:
            with contextlib.suppress(EmuError):  # a full /dev/shm must not end this thread
                self._answer()

    def _answer(self) -> None:
        rank_context = self._rank_context
        request = rank_context.job.words[Shared.STACK_REQUEST]
        wait_table = WaitTableCopy.read(self._wait_table_name)
        frames = current_frames()
        free = free_threads(wait_table, frames, self._bystanders)
        natives = native.free_threads(frames) if native.NativeProgram.is_compiled else {}
        # If the board has changed meanwhile, the fingerprint will not match it, and nobody will use the count.
        rank_context.wait_table.publish_census(wait_table.fingerprint, len(free) + len(natives))
        if rank_context.row[Row.STACK_ANSWER] != request:
            if rank_context.sync_trace:  # the job may be about to be ended
                rank_context.sync_trace.flush()
            publish_stacks(rank_context, frames, free, natives)
            rank_context.row[Row.STACK_ANSWER] = request
        frames.clear()  # it holds this very frame, and through it the program's

    def _watch(self) -> None:
        job = self._rank_context.job
        watchdog = self._watchdog = self._watchdog or Watchdog(job, self._nap)
        now = time.monotonic_ns()
        if now - job.words[Shared.LAST_WATCH] < 0.9e9 * watchdog.interval:
            return
        if any(slot.wait for slot in WaitTableCopy.read(self._wait_table_name).slots):
            job.words[Shared.LAST_WATCH] = now
            with contextlib.suppress(EmuError), turn_to_diagnose(job) as ours:
                if ours and (verdict := watchdog.check()) and verdict.stuck:
                    publish(watchdog, verdict, proved=True)
