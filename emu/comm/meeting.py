"""Where the members of a communicator from a rank table find each other."""

from __future__ import annotations

import os

from emu.errors import EmuError, HcclCode
from emu.job.admission import admit
from emu.job.identity import identify_by_table
from emu.job.job import Job, Membership, RankWord
from emu.job.variables import Supervisor
from emu.runtime.process import RankProcess


class TableMeeting:
    """One member's hold on the ``job`` that has the communicator's names. Any one thread may leave it.

    That is the member's own job, if a launcher or a name has defined one. Otherwise only the table says who belongs
    together, and the members claim their ranks in a job that is made for the purpose.
    """

    def __init__(self, process: RankProcess, path: str, rank: int, size: int) -> None:
        self._rank_context = process.rank_context
        self._rank = rank
        self.job: Job = self._rank_context.job
        if process.helps:
            self.job = process.helps.job
            process.hold(self.job.id)
        elif self.job.takes_workers and size > 1 and not self.job.name:
            try:
                self.job = admit(identify_by_table(path, rank, size, Supervisor.read(os.environ)), is_meeting=True).job
            except EmuError as error:
                raise EmuError(str(error), HcclCode.PARA) from None
            self._rank_context.seats.append(self.job)

    def leave(self, *, withdraws: bool) -> None:
        """A member that ``withdraws`` leaves its rank free for its next attempt."""
        if self.job in self._rank_context.seats[1:]:
            self._rank_context.seats.remove(self.job)
            if withdraws:
                self.job.row(self._rank)[RankWord.PID] = 0
                self.job.row(self._rank)[RankWord.STATE] = Membership.ABSENT
            self.job.namespace.leave()
