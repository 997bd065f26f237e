"""Running one command line from start to end, with all the jobs that its processes form."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from emu.hang.conclusion import unfired_faults
from emu.hang.reader import describe_wait_status
from emu.hang.stacks import ask_for_stacks
from emu.hang.watchdog import Verdict
from emu.ipc import namespace
from emu.ipc.files import path_for_others
from emu.job.clock import RunningClock
from emu.job.job import Job, JobSpec, RankWord
from emu.job.settings import Settings, topology_for
from emu.job.variables import TABLE_VARIABLE, rank_variables, supervisor_variables
from emu.launch.children import Children
from emu.launch.jobs import Jobs
from emu.launch.outcome import FOUND_ERROR, TIMED_OUT, Outcome, combine, output_failure
from emu.launch.output import COMMAND, Output
from emu.launch.parents import SecondParent
from emu.launch.programs import Program
from emu.launch.watched import Announce, Records, WatchedJob
from emu.report.findings import Finding
from emu.runtime.streams import OutputRequests
from emu.sanitizer.threads import wrap_thread_methods
from emu.topology.model import Topology

_SLOW_TO_END = 100  # ranks
_NOBODY = -1
_EXPLAIN_AFTER = 2.0  # seconds


@dataclass(frozen=True)
class JobPlan:
    """What to run, and how."""

    programs: Sequence[Program]
    settings: Settings
    command: str  # as reports and 'emu status' show it
    timeout: float = math.inf  # seconds, not counting any for which the launcher is stopped
    timeout_name: str = "--timeout"  # how a message introduces the timeout
    trace: bool = False
    check: bool = False
    is_launch_line: bool = False  # the one program is another launcher or a script, and is no rank itself
    second_parent: SecondParent | None = None


def run_job(plan: JobPlan, output: Output, announce: Announce = lambda _: None) -> Outcome:
    """Run the plan, and block until it has ended.

    The calling process must have one thread. It forks the ranks, and adopts their orphans.

    ``announce`` is told of a timeout that the job has survived, since that job may never end, of a hang that is held
    for a debugger, and of a large job's first finding, since its ranks take a while to end.
    """
    namespace.sweep()
    with contextlib.ExitStack() as stack:
        settings = plan.settings
        records = Records(None, None)
        if plan.trace:
            spill = stack.enter_context(_nameless_file())
            records = records._replace(spill=spill)
            settings = dataclasses.replace(settings, spill=path_for_others(spill))
        if plan.check:
            wrap_thread_methods()
            sync_traces = stack.enter_context(_nameless_file())
            records = records._replace(sync_traces=sync_traces)
            settings = dataclasses.replace(settings, sync_trace=path_for_others(sync_traces))
        job = Job.start(JobSpec(_topology(plan), settings, plan.command), launcher=True)
        stack.callback(job.namespace.leave)
        return _Supervisor(plan, job, output, announce, records).run()


def _topology(plan: JobPlan) -> Topology:
    size = sum(program.count for program in plan.programs)
    if size > 1:  # a single process may start any number of ranks
        plan.settings.check_size(size)
    if not plan.is_launch_line:
        return topology_for(plan.settings, size)
    return Topology.even(
        1, soc=topology_for(plan.settings, None).soc if plan.settings.rank_table else plan.settings.soc
    )


def _nameless_file() -> IO[bytes]:
    """A temporary file that cannot be left behind."""
    import tempfile  # only now: it loads random, which then costs every fork a reseeding

    return tempfile.TemporaryFile()


class _Supervisor:
    """Starts the plan's processes, and watches them until they have ended or there is a reason to end them.

    It owns the child processes, the jobs and the timeout, and runs on the launcher's only thread.
    """

    def __init__(self, plan: JobPlan, job: Job, output: Output, announce: Announce, records: Records) -> None:
        self._plan = plan
        self._job = job
        self._announce = announce
        self._records = records
        debug_rank = job.settings.debug_rank
        if debug_rank is not None and plan.is_launch_line:
            debug_rank = _NOBODY  # the rank will take the terminal itself
        self._children = Children(job.world_size, output, self._on_exit, debug_rank, plan.second_parent)
        self._jobs = Jobs(job, records, lambda each: WatchedJob(each, self._nap, announce, self._children.say))
        self._output_requests = OutputRequests(job) if job.settings.collects_output else None
        self._next_check = 0.0  # on time.monotonic
        self._explain_at = 0.0  # likewise
        self._clock = RunningClock()
        self._deadline = math.inf if debug_rank is not None else self._clock.now() + plan.timeout  # on that clock
        self._status = 0  # these two are set if something other than a job is the reason to end
        self._remark = ""
        output.is_in_a_hurry = lambda: bool(self._children.stop_signal) or self._time_left() < 0

    def run(self) -> Outcome:
        try:
            with self._children:
                self._start_ranks()
                verdicts = self._follow()
                outcomes = {each: each.outcome(verdict) for each, verdict in verdicts.items()}
                self._prepare_to_end(outcomes)
            for watched, outcome in outcomes.items():
                watched.add_records(outcome, self._records, ended_well=not (outcome.status or self._status))
        finally:
            self._jobs.release_all()
        return self._conclude(combine([*self._jobs.outcomes, *outcomes.values()]))

    def _prepare_to_end(self, outcomes: dict[WatchedJob, Outcome]) -> None:
        children = self._children
        findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
        ended_well = not (self._status or self._jobs.command_status or children.running) and not any(
            outcome.status or any(rank.failure for rank in outcome.snapshot.ranks)  # it could not end its children
            for outcome in outcomes.values()
        )
        if ended_well and (names := children.spare_leftovers()):
            self._remark = f"the ranks have ended, and have left {_listed(names)} running"
        elif self._plan.check:
            for watched in outcomes:
                ask_for_stacks(watched.job, self._nap)  # which also has the ranks write their sync traces out
        elif len(children.running) > _SLOW_TO_END and findings:
            children.pump(0)
            self._announce(findings[0])

    def _conclude(self, outcome: Outcome) -> Outcome:
        """Add what concerns no single job."""
        has_error = any(finding.severity == "error" for finding in outcome.findings)
        if self._jobs.command_status and not (has_error or self._status):
            what, outcome.status = describe_wait_status(self._jobs.command_status)
            message = f"the command {what}: {self._plan.command[:200]}"
            outcome.findings.insert(0, Finding("rank-failed", "error", None, message, [], [], []))
        if self._plan.check and not (self._jobs.has_had_ranks or self._remark or outcome.status):
            self._remark = "no process has called the emulator, so nothing was checked"
        unfired = unfired_faults(
            spec for spec in dict.fromkeys(self._job.settings.faults) if spec not in self._jobs.fired_faults
        )
        outcome.findings += unfired
        if unfired and self._plan.check:
            outcome.status = outcome.status or FOUND_ERROR
        if self._children.output_error and not (self._status or outcome.status):  # the last lines could not be written
            self._status, self._remark = output_failure(self._children.output_error)
        outcome.status = self._status or outcome.status
        if not any(finding.message.startswith(self._remark) for finding in outcome.findings) or not self._status:
            outcome.remark = self._remark
        return outcome

    def _start_ranks(self) -> None:
        programs = [program for program in self._plan.programs for _ in range(program.count)]
        # Before the first fork, since each page that we write between two forks is copied.
        environments = [self._environment(rank, program) for rank, program in enumerate(programs)]
        is_command = self._plan.is_launch_line and self._job.settings.collects_output
        with self._second_parent_starting(programs, environments) as odd_ranks:
            for rank, program in enumerate(programs):
                if rank not in odd_ranks and not self._children.stop_signal:
                    self._tick()
                    writer = COMMAND if is_command else rank
                    pid = self._children.start(rank, program.enter, environments[rank], writer)
                    self._job.row(rank)[RankWord.CHILD_PID] = pid

    @contextlib.contextmanager
    def _second_parent_starting(
        self, programs: Sequence[Program], environments: Sequence[dict[str, str]]
    ) -> Iterator[set[int]]:
        """Gives the ranks that it forks during the block."""
        parent = self._plan.second_parent
        forked = [rank for rank, program in enumerate(programs) if program.recipe]
        ranks = forked[1::2]
        if self._job.settings.debug_rank in ranks:  # it must stay in our process group, so the ranks change sides
            ranks = forked[::2]
        if not (parent and ranks):
            yield set()
            return
        starts = [self._children.describe_start(rank, programs[rank].recipe, environments[rank]) for rank in ranks]
        parent.ask(starts, check=self._plan.check)
        try:
            yield set(ranks)
        finally:
            pids, error = parent.started()
            for rank, pid in zip(ranks, pids, strict=False):
                self._children.running[pid] = rank
                self._job.row(rank)[RankWord.CHILD_PID] = pid
        if error:
            raise error

    def _environment(self, rank: int, program: Program) -> dict[str, str]:
        job = self._job
        table = self._plan.settings.rank_table
        environment = {**program.environment, **supervisor_variables(job.id, rank, job.world_size)}
        if table:
            environment[TABLE_VARIABLE] = os.path.abspath(table)
        if not self._plan.is_launch_line:
            environment |= rank_variables(rank, job.topology.placements)
        elif table:
            environment["EMU_RANK_TABLE"] = os.path.abspath(table)
        if job.settings.debug_rank not in (None, rank) and job.world_size > 1:
            environment["PYTHONBREAKPOINT"] = "0"
        return environment

    def _tick(self) -> float:
        """Read the clock. Every loop that blocks must do so, or its time is taken for a stop."""
        return self._clock.tick(self._jobs.interval)

    def _time_left(self) -> float:
        """Seconds until the job's timeout."""
        return self._deadline - self._tick()

    def _on_exit(self, rank: int, wait_status: int) -> None:
        self._jobs.record_exit(rank, wait_status)
        if wait_status:
            self._next_check = 0

    def _nap(self, seconds: float) -> None:
        """Sleep, but go on passing output on and reaping ranks."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._tick()
            self._pump(left)

    def _pump(self, timeout: float) -> None:
        self._children.pump(timeout)
        for request in self._output_requests.take() if self._output_requests else ():
            self._children.add_pipe(*request)

    def _follow(self) -> dict[WatchedJob, Verdict]:
        """Block until there is a reason to end. Returns the verdict on each job that is left."""
        children = self._children
        jobs = self._jobs
        self._next_check = time.monotonic() + jobs.interval
        while True:
            if number := children.stop_signal:
                reason = "interrupted" if number == signal.SIGINT else f"ended by {signal.Signals(number).name}"
                return self._interrupt(128 + number, reason)
            if children.output_error:
                self._status, self._remark = output_failure(children.output_error)
                return {each: each.empty_verdict() for each in jobs.refreshed()}
            if not (children.running or self._awaits_background()):
                # A script's "wait" succeeds whatever became of its commands.
                has_succeeded = not (jobs.has_failed_child or self._plan.is_launch_line)
                return {each: each.last_verdict(program_has_succeeded=has_succeeded) for each in jobs.refreshed()}
            time_left = self._time_left()
            if time_left < 0:
                children.pump(0)  # a slow reader may have kept us from seeing the ranks end
                if children.running or self._awaits_background():
                    limit = f"{self._plan.timeout_name} {self._plan.timeout:g} s"
                    return self._interrupt(TIMED_OUT, f"the job did not end within {limit}")
            elif (until_check := self._next_check - time.monotonic()) > 0:
                self._pump(min(until_check, time_left))
            elif verdicts := self._check():
                return verdicts

    def _check(self) -> dict[WatchedJob, Verdict]:
        self._next_check = time.monotonic() + self._jobs.interval
        self._jobs.retire_finished()
        watched = self._jobs.refreshed()
        for each in watched:
            if verdict := each.check():
                return {other: verdict if other is each else other.empty_verdict() for other in watched}
        return {}

    def _interrupt(self, status: int, reason: str) -> dict[WatchedJob, Verdict]:
        """Say what the jobs were doing. Ranks that we have started count even before they have joined."""
        self._status = status
        self._remark = reason
        watched = self._jobs.refreshed()
        live = [each for each in watched if each.job.has_live_rank()]
        if not (live or self._plan.is_launch_line):
            live = watched[:1]
        return {each: each.watchdog.interrupt(reason) if each in live else each.empty_verdict() for each in watched}

    def _awaits_background(self) -> bool:
        """Whether our children have succeeded, but have left ranks running, as a script without ``wait`` does."""
        jobs = self._jobs
        if jobs.has_failed_child or not self._children.has_descendants():
            return False
        if any(each.job.has_live_rank() or jobs.expects_ranks(each) for each in jobs.refreshed()):
            return True
        if self._plan.is_launch_line and self._children.leftovers_may_bring_ranks(jobs.last_rank_start()):
            self._explain_waiting()
            return True
        return False

    def _explain_waiting(self) -> None:
        """What a script has left behind may be a server that never becomes a rank."""
        self._explain_at = self._explain_at or time.monotonic() + _EXPLAIN_AFTER
        if time.monotonic() > self._explain_at:
            self._explain_at = math.inf
            names = _listed(self._children.leftovers())
            self._children.say(f"emurun: the command has ended; waiting for {names}, from which ranks may yet come")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
