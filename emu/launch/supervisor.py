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
from emu.hang.conclusion import only_peers_were_killed
from emu.hang.handler import publish
from emu.hang.stacks import ask_for_stacks
from emu.hang.watchdog import Verdict, Watchdog
from emu.ipc import namespace
from emu.ipc.files import path_for_others
from emu.job.clock import RunningClock
from emu.job.identity import rank_environment
from emu.job.job import Job, JobWord, RankWord
from emu.job.settings import Settings
from emu.launch.children import Children
from emu.launch.output import Output
from emu.launch.programs import Program
from emu.launch.reports import gather_tracks
from emu.report.findings import Finding
from emu.report.trace import Track
from emu.sanitizer.threads import wrap_thread_methods

# Exit statuses.
OUTPUT_FAILED = 2
FOUND_ERROR = 3
TIMED_OUT = 124

_ANNOUNCE_AFTER_NS = 1_500_000_000
_SLOW_TO_END = 100  # ranks
# Under --keep-going, warnings of these kinds are what the program has set out to survive, or follow from that.
_SURVIVABLE = ("rank-failed", "rank-exited", "deadlock", "slow-rank", "collective-mismatch", "incomplete-check")


@dataclass(frozen=True)
class JobPlan:
    """What to run, and how."""

    programs: Sequence[Program]
    settings: Settings
    command: str  # as reports and 'emu status' show it
    timeout: float = math.inf  # seconds, not counting any for which the launcher is stopped
    timeout_name: str = "--timeout"  # how a message introduces the timeout
    debug_rank: int | None = None
    trace: bool = False
    check: bool = False
    keep_going: bool = False


@dataclass
class Outcome:
    """How a job ended."""

    status: int  # the launcher's exit status
    findings: list[Finding]
    snapshot: Snapshot  # from just before the ranks were ended
    started_at: int
    remark: str = ""  # how the job ended, if no finding says so
    tracks: list[Track] = field(default_factory=list)


def run_job(plan: JobPlan, output: Output, announce: Callable[[Finding], None] = lambda _: None) -> Outcome:
    """Run a job, and block until it has ended.

    The calling process must have one thread. It forks the ranks, and adopts their orphans.

    ``announce`` is told of a timeout that the job has survived, since that job may never end, and of a large job's
    first finding, since its ranks take a while to end.
    """
    namespace.sweep()
    with contextlib.ExitStack() as stack:
        settings = dataclasses.replace(
            plan.settings, timeouts_suspended=plan.debug_rank is not None, keep_going=plan.keep_going
        )
        if plan.trace:
            spill = stack.enter_context(_nameless_file())
            settings = dataclasses.replace(settings, spill=path_for_others(spill))
        if plan.check:
            wrap_thread_methods()
            sync_traces = stack.enter_context(_nameless_file())
            settings = dataclasses.replace(settings, sync_trace=path_for_others(sync_traces))
        job = Job.start(sum(program.count for program in plan.programs), settings, command=plan.command, launcher=True)
        stack.callback(job.namespace.leave)
        outcome = _Supervisor(plan, job, output, announce).run()
        if plan.check:
            from emu.sanitizer.analysis import check

            _add_check(outcome, check(job, sync_traces, ended_well=outcome.status == 0), plan.keep_going)
        if plan.trace:
            outcome.tracks = gather_tracks(job, spill)
        return outcome


def _nameless_file() -> IO[bytes]:
    """A temporary file that cannot be left behind."""
    import tempfile  # only now: it loads random, which then costs every fork a reseeding

    return tempfile.TemporaryFile()


def _add_check(outcome: Outcome, found: list[Finding], keep_going: bool) -> None:
    """Merge the findings of --check into the outcome. Under --check, warnings too make the job fail.

    A memory error comes first, since a failure or a hang may be its effect.
    """
    errors = [finding for finding in found if finding.severity == "error"]
    superseded = {"lost-signal"} & {finding.kind for finding in found}
    others = [finding for finding in outcome.findings if finding.kind not in superseded]
    warnings = [finding for finding in found if finding not in errors]
    causes = []
    if outcome.findings and outcome.findings[0].kind in superseded:  # the records that merged led to the hang
        causes = [finding for finding in warnings if finding.kind in superseded]
    outcome.findings = [*errors, *causes, *others, *(finding for finding in warnings if finding not in causes)]
    failed = any(finding.kind == "rank-failed" for finding in others)
    counted = [finding for finding in outcome.findings if not (keep_going and finding.kind in _SURVIVABLE)]
    if (counted and outcome.status == 0) or (errors and failed):
        outcome.status = FOUND_ERROR


class _Supervisor:
    """Starts one job's ranks, and watches them until the job is over.

    It owns the child processes, the watchdog and the job's timeout, and runs on the launcher's only thread.
    """

    def __init__(self, plan: JobPlan, job: Job, output: Output, announce: Callable[[Finding], None]) -> None:
        self._plan = plan
        self._job = job
        self._announce = announce
        self._verdicts_announced = 0
        self._announced: set[object] = set()
        self._children = Children(job.size, output, self._on_exit, plan.debug_rank)
        self._watchdog = Watchdog(job, self._nap)
        self._next_check = 0.0  # on time.monotonic
        self._clock = RunningClock()
        self._deadline = math.inf  # on that clock
        if plan.debug_rank is None:
            self._deadline = self._clock.now() + plan.timeout
        output.is_in_a_hurry = lambda: bool(self._children.stop_signal) or self._time_left() < 0

    def run(self) -> Outcome:
        with self._children as children:
            self._start_ranks()
            outcome = self._follow()
            has_failure = any(rank.failure for rank in outcome.snapshot.ranks)  # so it could not end its children
            if not (outcome.status or has_failure or children.running) and (names := children.spare_leftovers()):
                listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
                outcome.remark = f"the ranks have ended, and have left {listed} running"
            elif self._plan.check and children.running:
                ask_for_stacks(self._job, self._nap)  # which also has the ranks write their sync traces out
            elif len(children.running) > _SLOW_TO_END and outcome.findings:
                children.pump(0)
                self._announce(outcome.findings[0])
        if outcome.status == 0 and children.output_error:  # the last lines could not be written
            outcome.status, outcome.remark = _output_failure(children.output_error)
        return outcome

    def _start_ranks(self) -> None:
        programs = [program for program in self._plan.programs for _ in range(program.count)]
        # Before the first fork, since each page that we write between two forks is copied.
        environments = [self._environment(rank, program) for rank, program in enumerate(programs)]
        for rank, program in enumerate(programs):
            if self._children.stop_signal:
                break
            self._tick()
            self._job.row(rank)[RankWord.CHILD_PID] = self._children.start(rank, program.enter, environments[rank])

    def _tick(self) -> float:
        """Read the clock. Every loop that blocks must do so, or its time is taken for a stop."""
        return self._clock.tick(self._watchdog.interval)

    def _time_left(self) -> float:
        """Seconds until the job's timeout."""
        return self._deadline - self._tick()

    def _environment(self, rank: int, program: Program) -> dict[str, str]:
        plan = self._plan
        job = self._job
        environment = {**program.environment, **rank_environment(job.id, rank, job.topology.placements)}
        if plan.settings.rank_table:
            environment["RANK_TABLE_FILE"] = os.path.abspath(plan.settings.rank_table)
        if plan.debug_rank not in (None, rank):
            environment["PYTHONBREAKPOINT"] = "0"
        return environment

    def _on_exit(self, rank: int, wait_status: int) -> None:
        row = self._job.row(rank)
        row[RankWord.WAIT_STATUS] = wait_status
        row[RankWord.ENDED_AT] = time.monotonic_ns()
        if wait_status:
            self._next_check = 0

    def _nap(self, seconds: float) -> None:
        """Sleep, but go on passing output on and reaping ranks."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._tick()
            self._children.pump(left)

    def _follow(self) -> Outcome:
        """Block until there is a reason to end the job."""
        children = self._children
        watchdog = self._watchdog
        self._next_check = time.monotonic() + watchdog.interval
        while True:
            if number := children.stop_signal:
                reason = "interrupted" if number == signal.SIGINT else f"ended by {signal.Signals(number).name}"
                return self._outcome(watchdog.interrupt(reason), 128 + number, reason)
            if children.output_error:
                return self._outcome(self._empty_verdict(), *_output_failure(children.output_error))
            if not children.running:
                return self._outcome(watchdog.check() or self._empty_verdict())
            time_left = self._time_left()
            if time_left < 0:
                children.pump(0)  # a slow reader may have kept us from seeing the ranks end
                if not children.running:
                    continue
                reason = f"the job did not end within {self._plan.timeout_name} {self._plan.timeout:g} s"
                return self._outcome(watchdog.interrupt(reason), TIMED_OUT, reason)
            until_check = self._next_check - time.monotonic()
            if until_check > 0:
                children.pump(min(until_check, time_left))
            elif verdict := self._check():
                return self._outcome(verdict)

    def _check(self) -> Verdict | None:
        """Look for a hang or a failure that ends the job."""
        self._next_check = time.monotonic() + self._watchdog.interval
        verdict = self._watchdog.check(ends_at_failure=not self._plan.keep_going)
        if self._plan.keep_going:
            if verdict and verdict.stuck:
                publish(self._watchdog, verdict, proved=True)
        elif verdict:
            return verdict
        elif self._job.words[JobWord.VERDICTS]:  # a rank proved a hang first, as its wait expired
            return self._empty_verdict()
        self._announce_timeouts()
        return None

    def _announce_timeouts(self) -> None:
        for verdict in self._watchdog.reader.job_events.verdicts(self._verdicts_announced):
            if time.monotonic_ns() - verdict.at <= _ANNOUNCE_AFTER_NS:
                break  # the job may still end of this timeout
            self._verdicts_announced += 1
            for finding in verdict.findings:
                key = (finding["kind"], *finding["culprits"])
                if key not in self._announced:
                    self._announced.add(key)
                    self._announce(Finding.from_json(finding).as_warning())

    def _empty_verdict(self) -> Verdict:
        """A snapshot, with no finding of the watchdog's own."""
        snapshot = self._watchdog.reader.snapshot()
        self._watchdog.reader.add_tasks(snapshot)
        return Verdict([], [], snapshot)

    def _outcome(self, verdict: Verdict, status: int | None = None, remark: str = "") -> Outcome:
        findings = self._watchdog.conclude(verdict)
        if status is None:
            status = _status_for(findings, verdict.snapshot, keep_going=self._plan.keep_going)
        if any(finding.message.startswith(remark) for finding in findings):
            remark = ""
        return Outcome(status, findings, verdict.snapshot, self._job.started_at, remark)


def _status_for(findings: Sequence[Finding], snapshot: Snapshot, *, keep_going: bool) -> int:
    """If the first error is a rank's failure, the job has that rank's exit status."""
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors and errors[0].kind == "rank-failed":
        failure = snapshot.ranks[errors[0].culprits[0]].failure
        return failure.status if failure else 1
    has_survived = keep_going and only_peers_were_killed(snapshot)
    if errors or (any(rank.failure for rank in snapshot.ranks) and not has_survived):
        return FOUND_ERROR
    return 0


def _output_failure(error: OSError) -> tuple[int, str]:
    """The exit status and the remark. Like other commands, we end silently when our reader has gone."""
    if isinstance(error, BrokenPipeError):
        return 128 + signal.SIGPIPE, ""
    return OUTPUT_FAILED, f"cannot write the ranks' output: {error.strerror}"
