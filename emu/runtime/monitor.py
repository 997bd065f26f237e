"""The thread that looks after a rank while the program's own threads are blocked or busy."""

from __future__ import annotations

import os
import signal

from emu.ipc.semaphore import Semaphore
from emu.job.job import Row
from emu.job.member import Member
from emu.stream.worker import Worker


class Monitor(Worker):
    def __init__(self, member: Member) -> None:
        super().__init__()
        self._member = member
        self._bell = Semaphore.create(member.new_uid())
        member.row[Row.MONITOR] = self._bell.uid.serial
        self.start("emu monitor")

    def pre_start(self) -> None:
        # The kernel ends the launcher's own children with it. Their children have to look.
        launcher = self._member.job.launcher_pid
        self.interval = 0.5 if launcher and launcher != os.getppid() else 60

    def handler(self) -> None:
        job = self._member.job
        while self.interval:
            self._bell.take(self.interval)
            if self.interval and job.launcher_pid and not job.launcher_is_alive():
                os.kill(os.getpid(), signal.SIGKILL)

    def pre_stop(self) -> None:
        self.interval = 0
        self._bell.give()
