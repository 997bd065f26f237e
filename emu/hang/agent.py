"""The thread that speaks for a rank while the program's own threads are blocked or busy."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Collection

from emu.core.rank_context import Member
from emu.errors import EmuError
from emu.evidence.wait_table import BoardImage
from emu.hang.handler import publish, turn_to_judge
from emu.hang.stacks import current_frames, free_threads, publish_stacks
from emu.hang.watchdog import Watcher
from emu.ipc.semaphore import Semaphore
from emu.job.job import Row, Shared
from emu.runtime import native
from emu.stream.worker import STOP_COUNTER, Worker


class Monitor(Worker):
    """When rung, it counts the threads and lists their stacks. Without a launcher, it also watches the job.

    ``bystanders`` are threads that are known never to use this rank.
    """

    def __init__(self, member: Member, bystanders: Collection[int] = ()) -> None:
        super().__init__()
        self._member = member
        self._bystanders = bystanders
        self._board_name = member.job.file(f"board-{member.rank}")
        self._bell = Semaphore.create(member.new_uid())
        self._watcher: Watcher | None = None
        self.start("emu monitor")
        member.row[Row.MONITOR] = self._bell.uid.serial

    def pre_start(self) -> None:
        job = self._member.job
        if not job.launcher_pid:
            self.interval = 0.1 + job.size / 500
        else:  # the kernel ends the launcher's own children with it, but their children have to look
            self.interval = 60 if job.launcher_pid == os.getppid() else 0.5

    def handler(self) -> None:
        job = self._member.job
        while self.interval:
            self._nap(self.interval)
            if not job.launcher_pid:
                self._watch()
            elif not job.launcher_is_alive():
                os.kill(os.getpid(), signal.SIGKILL)

    def pre_stop(self) -> None:
        self.interval = 0
        self._bell.give()

    def end(self) -> None:
        self.stop(100 * STOP_COUNTER)

    def _nap(self, seconds: float) -> None:
        if self._bell.take(seconds) and self.interval:
            with contextlib.suppress(EmuError):  # a full /dev/shm must not end this thread
                self._answer()

    def _answer(self) -> None:
        member = self._member
        request = member.job.words[Shared.STACK_REQUEST]
        board = BoardImage.read(self._board_name)
        frames = current_frames()
        free = free_threads(board, frames, self._bystanders)
        natives = native.free_threads(frames) if native.Program.is_compiled else {}
        # If the board has changed meanwhile, the fingerprint will not match it, and nobody will use the count.
        member.board.publish_census(board.fingerprint, len(free) + len(natives))
        if member.row[Row.STACK_ANSWER] != request:
            if member.journal:  # the job may be about to be ended
                member.journal.flush()
            publish_stacks(member, frames, free, natives)
            member.row[Row.STACK_ANSWER] = request
        frames.clear()  # it holds this very frame, and through it the program's

    def _watch(self) -> None:
        job = self._member.job
        watcher = self._watcher = self._watcher or Watcher(job, self._nap)
        now = time.monotonic_ns()
        if now - job.words[Shared.LAST_WATCH] < 0.9e9 * watcher.interval:
            return
        if any(slot.wait for slot in BoardImage.read(self._board_name).slots):
            job.words[Shared.LAST_WATCH] = now
            with contextlib.suppress(EmuError), turn_to_judge(job) as ours:
                if ours and (verdict := watcher.check()) and verdict.stuck:
                    publish(watcher, verdict, proved=True)
