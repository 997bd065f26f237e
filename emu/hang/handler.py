"""Diagnosis from inside a rank. Verdicts go through the job's notes, so that one rank's work serves all."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Iterator

from emu.core.rank_context import RankContext
from emu.core.waits import Wait
from emu.errors import AclCode, EmuError
from emu.evidence.job_events import JobEvent, JobEventReader, add_job_event
from emu.evidence.wait_table import ActorSlot, WaitTableCopy
from emu.hang.blame import explain_timeout
from emu.hang.conclusion import lost_signals
from emu.hang.proof import prove
from emu.hang.stacks import users_frames
from emu.hang.watchdog import Verdict, Watchdog
from emu.ipc.names import Uid
from emu.ipc.namespace import Namespace
from emu.ipc.parking import post_semaphore
from emu.job.job import DIAGNOSIS_LEASE, Job, Shared
from emu.report.findings import Finding
from emu.report.text import render

_FRESH_NS = 2_000_000_000  # an older explanation would show stacks that have moved on
_HOST_TIMEOUTS = (AclCode.STREAM_SYNC_TIMEOUT, AclCode.EVENT_SYNC_TIMEOUT)
_TURN_WITHIN = 5.0  # after that, whoever is diagnosing is taken to be stopped


class HangHandler:
    """The hook that ``RankContext.block`` calls."""

    def __init__(self, rank_context: RankContext) -> None:
        self._rank_context = rank_context
        self._job_events = JobEventReader(rank_context.job)

    def verdict(self, actor: ActorSlot, wait: Wait) -> EmuError | None:
        return self._noted(actor, wait, expired=False)

    def timed_out(self, actor: ActorSlot, wait: Wait) -> EmuError | None:
        deadline = time.monotonic() + _TURN_WITHIN
        while not (error := self._noted(actor, wait, expired=True)) and not self._rank_context.refusal:
            with turn_to_diagnose(self._rank_context.job) as ours:
                if ours or time.monotonic() > deadline:
                    return self._noted(actor, wait, expired=True) or self._diagnose(actor, wait)
            time.sleep(0.02)
        return error or wait.expired()

    def recall(self, error: EmuError) -> EmuError:
        for job_event in self._job_events.read("verdict"):
            if job_event["verdict"] == error.verdict:
                error.findings = job_event["findings"]
                error.args = (f"{error}: {render([Finding.from_json(finding) for finding in error.findings])}",)
        return error

    def _diagnose(self, actor: ActorSlot, wait: Wait) -> EmuError | None:
        watchdog = Watchdog(self._rank_context.job, time.sleep)
        snapshot = watchdog.inspect()
        expired = next(each for each in snapshot.ranks[self._rank_context.rank].actors if each.slot == actor.index)
        if wait.target and expired.wait and expired.wait.signalled:
            return None
        verdict = watchdog.diagnose(snapshot, *prove(snapshot))
        proved = verdict is not None and expired in verdict.stuck
        if verdict is None or not proved:
            finding, covered = explain_timeout(snapshot, expired)
            verdict = Verdict([finding], covered, snapshot)
        publish(watchdog, verdict, proved=proved)
        return self._noted(actor, wait, expired=True) or wait.expired()

    def _noted(self, actor: ActorSlot, wait: Wait, *, expired: bool) -> EmuError | None:
        this = [self._rank_context.rank, actor.index, actor.turn]
        for job_event in reversed(self._job_events.read("verdict")):
            ends_it = job_event["proved"] and not self._rank_context.job.launcher_pid
            if (ends_it or (expired and time.monotonic_ns() - job_event["at"] < _FRESH_NS)) and this in job_event[
                "waits"
            ]:
                return _error(job_event, wait)
        return None


def _error(job_event: JobEvent, wait: Wait) -> EmuError:
    findings = job_event["findings"] + job_event["warnings"]
    error = EmuError(render([Finding.from_json(finding) for finding in findings]), wait.code)
    error.findings, error.verdict = findings, job_event["verdict"]
    return error


@contextlib.contextmanager
def turn_to_diagnose(job: Job) -> Iterator[bool]:
    """Whether this thread is, for the length of the block, the only one to diagnose."""
    with contextlib.closing(Namespace(job.id)) as space:
        yield space.take_lease(DIAGNOSIS_LEASE)


def publish(watchdog: Watchdog, verdict: Verdict, *, proved: bool) -> None:
    """A proved verdict ends its waits now, or has the launcher end the job. Another explains them as they expire."""
    job = watchdog.job
    findings = verdict.findings
    if not findings:  # a rank failed of an earlier verdict, which is then the cause here too
        findings = [finding for finding in watchdog.conclude(verdict) if finding.severity == "error"]
    actors = [actor for actor in verdict.stuck if actor.wait and not actor.wait.fails_with_stream]
    add_job_event(
        job, "verdict", verdict=str(time.monotonic_ns()), proved=proved,
        findings=[finding.to_json() for finding in findings],
        warnings=[finding.to_json() for finding in lost_signals(watchdog.collisions())],
        waits=[(actor.rank, actor.slot, actor.turn) for actor in actors],
    )  # fmt: skip
    if proved:
        job.words[Shared.VERDICTS] = time.monotonic_ns()
        for rank in {actor.rank for actor in actors}:
            for slot in WaitTableCopy.read(job.file(f"waits-{rank}")).slots:
                if slot.wait:
                    post_semaphore(Uid(slot.wait.semaphore_job, slot.wait.semaphore_rank, slot.wait.semaphore_serial))


def publish_finding(job: Job, finding: Finding) -> str:
    """Report an error that needs no snapshot. The launcher, if any, ends the job. Returns the verdict's name."""
    verdict = time.monotonic_ns()
    add_job_event(
        job, "verdict", verdict=str(verdict), proved=True, findings=[finding.to_json()], warnings=[], waits=[]
    )
    job.words[Shared.VERDICTS] = verdict
    return str(verdict)


def record_failure(rank_context: RankContext, error: BaseException) -> None:
    """Leave what the report needs to say why this rank failed."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    ours = [each for each in chain if isinstance(each, EmuError)]
    status = 0
    if isinstance(error, SystemExit):
        status = error.code & 0xFF if isinstance(error.code, int) else 1
        what = f"exited with status {status}" + ("" if isinstance(error.code, int) else f": {error.code}")
    else:
        text = traceback.format_exception_only(error)
        what = "raised " + next(line for line in text if not line.startswith(" ")).strip()
    stack = users_frames(traceback.walk_tb(error.__traceback__))
    task = error.failed_task if isinstance(error, EmuError) else None
    if task and error.__cause__:  # go on into the kernel or callback
        stack += users_frames(traceback.walk_tb(error.__cause__.__traceback__))
    add_job_event(
        rank_context.job, "failure", rank=rank_context.rank, what=what[:4000], status=status, stack=stack, task=task,
        gave_up=any(each.code in _HOST_TIMEOUTS for each in ours),
        verdict=next((each.verdict for each in ours if each.verdict), ""),
        follows=next((each.follows_rank for each in ours if each.follows_rank is not None), None),
    )  # fmt: skip
