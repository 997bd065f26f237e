"""Running one job from start to end."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO

from emu.evidence.snapshot import Snapshot
from emu.hang.stacks import ask_for_stacks
from emu.hang.watchdog import Verdict, Watchdog
from emu.ipc import namespace
from emu.ipc.files import path_for_others
from emu.job.identity import rank_environment
from emu.job.job import Job, Row, Shared
from emu.job.settings import Settings
from emu.launch.children import Children
from emu.launch.output import Output
from emu.launch.programs import Program
from emu.launch.reports import gather_tracks
from emu.report.findings import Finding
from emu.report.trace import Track
from emu.sanitizer.threads import wrap_thread_methods

FOUND_ERROR, TIMED_OUT = 3, 124
_ANNOUNCE_AFTER_NS = 1_500_000_000
_SLOW_TO_END = 100  # ranks


@dataclass(frozen=True)
class JobPlan:
    programs: Sequence[Program]
    settings: Settings
    command: str
    timeout: float = math.inf
    timeout_name: str = "--timeout"
    debug_rank: int | None = None
    trace: bool = False
    check: bool = False


@dataclass
class Outcome:
    status: int
    findings: list[Finding]
    snapshot: Snapshot  # from just before the ranks were ended
    started_at: int
    remark: str = ""  # why the job ended, if no finding says so
    tracks: list[Track] = field(default_factory=list)


def run_job(plan: JobPlan, output: Output, announce: Callable[[Finding], None] = lambda _: None) -> Outcome:
    """The calling process must have one thread. It forks the ranks, and adopts their orphans.

    ``announce`` is told of a timeout that the job has survived, since that job may never end, and of a large job's
    first finding, since its ranks take a while to end.
    """
    namespace.sweep()
    with contextlib.ExitStack() as stack:
        settings = dataclasses.replace(plan.settings, timeouts_suspended=plan.debug_rank is not None)
        if plan.trace:
            spill = stack.enter_context(_nameless_file())
            settings = dataclasses.replace(settings, spill=path_for_others(spill))
        if plan.check:
            wrap_thread_methods()
            sync_traces = stack.enter_context(_nameless_file())
            settings = dataclasses.replace(settings, sync_trace=path_for_others(sync_traces))
        job = Job.start(sum(program.count for program in plan.programs), settings, command=plan.command, launcher=True)
        stack.callback(job.space.leave)
        outcome = _Supervisor(plan, job, output, announce).run()
        if plan.check:
            from emu.sanitizer.analysis import check

            _add_check(outcome, check(job, sync_traces, ended_well=outcome.status == 0))
        if plan.trace:
            outcome.tracks = gather_tracks(job, spill)
        return outcome


def _nameless_file() -> IO[bytes]:
    """It cannot be left behind."""
    import tempfile  # which loads random, and that reseeds itself in every fork

    return tempfile.TemporaryFile()


def _add_check(outcome: Outcome, found: list[Finding]) -> None:
    """A memory error comes first, since a failure or a hang may be its effect. Under --check, warnings count too."""
    errors = [finding for finding in found if finding.severity == "error"]
    superseded = {"lost-signal"} & {finding.kind for finding in found}
    others = [finding for finding in outcome.findings if finding.kind not in superseded]
    outcome.findings = [*errors, *others, *(finding for finding in found if finding not in errors)]
    failed = any(finding.kind == "rank-failed" for finding in others)
    if (outcome.findings and outcome.status == 0) or (errors and failed):
        outcome.status = FOUND_ERROR


class _Supervisor:
    def __init__(self, plan: JobPlan, job: Job, output: Output, announce: Callable[[Finding], None]) -> None:
        self._plan = plan
        self._job = job
        self._announce = announce
        self._announced: set[object] = set()
        self._children = Children(job.size, output, self._on_exit, plan.debug_rank)
        self._watchdog = Watchdog(job, self._nap)
        self._next_check = 0.0
        self._deadline = time.monotonic() + (plan.timeout if plan.debug_rank is None else math.inf)
        output.gives_up = lambda: bool(self._children.stop_signal) or time.monotonic() > self._deadline

    def run(self) -> Outcome:
        plan, job = self._plan, self._job
        programs = [program for program in plan.programs for _ in range(program.count)]
        # Before the first fork, since each page that we write between two forks is copied.
        environments = [self._environment(rank, program) for rank, program in enumerate(programs)]
        with self._children as children:
            for rank, program in enumerate(programs):
                if children.stop_signal:
                    break
                job.row(rank)[Row.CHILD_PID] = children.start(rank, program.enter, environments[rank])
            outcome = self._follow(self._deadline)
            if plan.check and children.running:
                ask_for_stacks(job, self._nap)  # which has them write their journals out
            elif len(children.running) > _SLOW_TO_END and outcome.findings:
                children.pump(0)
                self._announce(outcome.findings[0])
        if outcome.status == 0 and (error := children.output_error):  # of the last lines, perhaps
            outcome.status, outcome.remark = _output_failure(error)
        return outcome

    def _environment(self, rank: int, program: Program) -> dict[str, str]:
        plan, job = self._plan, self._job
        environment = {**program.environment, **rank_environment(job.id, rank, job.topology.placements)}
        if plan.settings.rank_table:
            environment["RANK_TABLE_FILE"] = os.path.abspath(plan.settings.rank_table)
        if plan.debug_rank not in (None, rank):
            environment["PYTHONBREAKPOINT"] = "0"
        return environment

    def _on_exit(self, rank: int, wait_status: int) -> None:
        row = self._job.row(rank)
        row[Row.WAIT_STATUS] = wait_status
        row[Row.ENDED_AT] = time.monotonic_ns()
        if wait_status:
            self._next_check = 0

    def _nap(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._children.pump(left)

    def _follow(self, deadline: float) -> Outcome:
        children, watchdog = self._children, self._watchdog
        self._next_check = time.monotonic() + watchdog.interval
        while True:
            if number := children.stop_signal:
                reason = "interrupted" if number == signal.SIGINT else f"ended by {signal.Signals(number).name}"
                return self._outcome(watchdog.interrupt(reason), 128 + number, reason)
            if children.output_error:
                return self._outcome(self._nothing(), *_output_failure(children.output_error))
            if not children.running:
                return self._outcome(watchdog.check() or self._nothing())
            if (now := time.monotonic()) > deadline:
                reason = f"the job did not end within {self._plan.timeout_name} {self._plan.timeout:g} s"
                return self._outcome(watchdog.interrupt(reason), TIMED_OUT, reason)
            if now >= self._next_check:
                self._next_check = now + watchdog.interval
                if verdict := watchdog.check():
                    return self._outcome(verdict)
                if self._job.words[Shared.VERDICTS]:  # a rank proved it first, as its wait expired
                    return self._outcome(self._nothing())
                self._announce_timeouts()
            else:
                children.pump(min(self._next_check, deadline) - now)

    def _announce_timeouts(self) -> None:
        for job_event in self._watchdog.reader.job_events.read("verdict"):
            for finding in job_event["findings"] if time.monotonic_ns() - job_event["at"] > _ANNOUNCE_AFTER_NS else ():
                if (key := (finding["kind"], *finding["culprits"])) not in self._announced:
                    self._announced.add(key)
                    self._announce(Finding.from_json(finding).as_warning())

    def _nothing(self) -> Verdict:
        snapshot = self._watchdog.reader.snapshot()
        self._watchdog.reader.add_tasks(snapshot)
        return Verdict([], [], snapshot)

    def _outcome(self, verdict: Verdict, status: int | None = None, remark: str = "") -> Outcome:
        findings = self._watchdog.conclude(verdict)
        errors = [finding for finding in findings if finding.severity == "error"]
        if status is None:
            failures = [rank.failure for rank in verdict.snapshot.ranks if rank.failure]
            if errors and errors[0].kind == "rank-failed":
                failure = verdict.snapshot.ranks[errors[0].culprits[0]].failure
                status = failure.status if failure else 1
            else:
                status = FOUND_ERROR if errors or failures else 0
        said = any(finding.message.startswith(remark) for finding in findings)
        return Outcome(status, findings, verdict.snapshot, self._job.started_at, "" if said else remark)


def _output_failure(error: OSError) -> tuple[int, str]:
    if isinstance(error, BrokenPipeError):
        return 128 + signal.SIGPIPE, ""
    return 2, f"cannot write the ranks' output: {error.strerror}"
