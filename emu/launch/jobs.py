"""The jobs that one launcher watches: its own, later rounds of that, and those of launchers and scripts below it."""

from __future__ import annotations

from collections.abc import Callable

from emu.ipc import namespace
from emu.ipc.names import MissingName
from emu.ipc.processes import start_order
from emu.job.arrivals import Arrivals
from emu.job.job import Job, Membership, RankWord
from emu.launch.outcome import Outcome
from emu.launch.watched import Records, WatchedJob


class Jobs:
    """Finds the jobs, gives them the exit statuses of the launcher's children, and lets go of those that are over.

    For the launcher's only thread.
    """

    def __init__(self, own: Job, records: Records, watch: Callable[[Job], WatchedJob]) -> None:
        self.outcomes: list[Outcome] = []  # of the jobs that are over
        self.fired_faults: set[str] = set()  # their specs; whole only after ``release_all``
        self.command_status = 0  # the wait status of a child that was no rank
        self.has_failed_child = False
        self.has_had_ranks = False  # likewise whole only after ``release_all``
        self._own = own
        self._records = records
        self._watch = watch
        self._watched = [watch(own)]  # oldest first
        self._found = 0
        self._last_rank_start = (0, 0)
        self._ended_ranks: list[int] = []

    @property
    def interval(self) -> float:
        """Seconds between two checks."""
        return max(each.watchdog.interval for each in self._watched)

    def refreshed(self) -> list[WatchedJob]:
        """Those that are not over, with the launcher's own first."""
        for ident in self._own.jobs_below(self._found):
            self._found += 1
            try:
                watched = self._watch(Job.observe(ident))
            except MissingName:  # its maker has failed halfway
                continue
            self._watched.append(watched)
            if self._is_round(watched) and not self._own.takes_workers:
                for rank in self._ended_ranks:
                    watched.record_exit(rank, 0)
        return list(self._watched)

    def _is_round(self, watched: WatchedJob) -> bool:
        """Whether the launcher has given the job's processes their ranks."""
        return watched.job.id == self._own.id or watched.job.is_round

    def last_rank_start(self) -> tuple[int, int]:
        """The ``start_order`` of the newest process that has been a rank."""
        for each in self.refreshed():
            self._note_starts(each)
        return self._last_rank_start

    def _note_starts(self, watched: WatchedJob) -> None:
        self._last_rank_start = max([self._last_rank_start, *map(start_order, Arrivals(watched.job).joined)])

    def expects_ranks(self, watched: WatchedJob) -> bool:
        """Whether a process is alive from which another rank of the job may come."""
        is_launchers_to_start = self._is_round(watched) and not self._own.takes_workers
        return not is_launchers_to_start and bool(Arrivals(watched.job).awaited())

    def record_exit(self, rank: int, wait_status: int) -> None:
        """The child that was started as ``rank`` has ended."""
        self.has_failed_child |= wait_status != 0
        self._ended_ranks.append(rank)
        if self._own.takes_workers:
            self._record_only_childs_exit(wait_status)
            return
        rounds = [each for each in self.refreshed() if self._is_round(each)]
        joined = [each for each in rounds if each.job.row(rank)[RankWord.STATE] != Membership.ABSENT]
        last = (joined or rounds[:1])[-1]
        for each in rounds[rounds.index(last) :]:
            each.record_exit(rank, wait_status if each is last else 0)

    def _record_only_childs_exit(self, wait_status: int) -> None:
        """It counts as a rank if it has joined a job, or if at most one process below it has."""
        pid = self._own.row(0)[RankWord.CHILD_PID]
        watched = self.refreshed()
        for each in reversed(watched):
            if pid in (pids := each.job.column(RankWord.PID)):
                each.record_exit(pids.index(pid), wait_status)
                return
        if self._found or self._own.size > 1 or self._own.is_alive(0):
            self.command_status = wait_status
            self._own.row(0)[RankWord.CHILD_PID] = 0
        elif wait_status or self._own.row(0)[RankWord.PID]:
            watched[0].record_exit(0, wait_status)

    def retire_finished(self) -> None:
        """A script may run any number of jobs, so each one's memory must go when it is over. Failed ones stay."""
        watched = self.refreshed()
        last_round = [each for each in watched if self._is_round(each)][-1]  # an exit status may yet be for it
        for each in watched[1:]:
            job = each.job
            is_unfinished_round = self._is_round(each) and not all(job.column(RankWord.PID))
            if each is last_round or is_unfinished_round or self.expects_ranks(each) or job.namespace.is_held():
                continue
            outcome = each.outcome(each.last_verdict())
            if outcome.status == 0:
                each.add_records(outcome, self._records, ended_well=True)
                self.outcomes.append(outcome)
                self._release(each)

    def release_all(self) -> None:
        for each in self.refreshed():
            self._release(each)

    def _release(self, watched: WatchedJob) -> None:
        self.has_had_ranks |= any(watched.job.column(RankWord.PID))
        self.fired_faults.update(fault.spec for fault in watched.watchdog.reader.job_events.fired_faults())
        if watched.job is not self._own:
            self._note_starts(watched)
            self._watched.remove(watched)
            namespace.stop_keeping(watched.job.id)
            watched.job.namespace.leave()
