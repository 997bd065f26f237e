"""Diagnosis from inside a rank. Verdicts go through the job's notes, so that one rank's work serves all."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Iterator

from emu.core.rank_context import Member
from emu.core.waits import Wait
from emu.errors import Code, EmuError
from emu.evidence.job_events import Note, NoteReader, add_note
from emu.evidence.wait_table import Actor, BoardImage
from emu.hang.blame import explain_timeout
from emu.hang.conclusion import lost_signals
from emu.hang.proof import prove
from emu.hang.stacks import users_frames
from emu.hang.watchdog import Verdict, Watcher
from emu.ipc.names import Uid
from emu.ipc.namespace import Namespace
from emu.ipc.parking import ring
from emu.job.job import JUDGE_SEAT, Job, Shared
from emu.report.findings import Finding
from emu.report.text import render

_FRESH_NS = 2_000_000_000  # an older explanation would show stacks that have moved on
_HOST_TIMEOUTS = (Code.STREAM_SYNC_TIMEOUT, Code.EVENT_SYNC_TIMEOUT)
_TURN_WITHIN = 5.0  # after that, whoever is diagnosing is taken to be stopped


class RankJudge:
    """The hook that ``Member.block`` calls."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._notes = NoteReader(member.job)

    def verdict(self, actor: Actor, wait: Wait) -> EmuError | None:
        return self._noted(actor, wait, expired=False)

    def timed_out(self, actor: Actor, wait: Wait) -> EmuError | None:
        deadline = time.monotonic() + _TURN_WITHIN
        while not (error := self._noted(actor, wait, expired=True)) and not self._member.refusal:
            with turn_to_judge(self._member.job) as ours:
                if ours or time.monotonic() > deadline:
                    return self._noted(actor, wait, expired=True) or self._diagnose(actor, wait)
            time.sleep(0.02)
        return error or wait.expired()

    def recall(self, error: EmuError) -> EmuError:
        for note in self._notes.read("verdict"):
            if note["verdict"] == error._verdict:
                error.findings = note["findings"]
                error.args = (f"{error}: {render([Finding.from_json(finding) for finding in error.findings])}",)
        return error

    def _diagnose(self, actor: Actor, wait: Wait) -> EmuError | None:
        watcher = Watcher(self._member.job, time.sleep)
        snapshot = watcher.inspect()
        expired = next(each for each in snapshot.ranks[self._member.rank].actors if each.slot == actor.index)
        if wait.target and expired.wait and expired.wait.signalled:
            return None
        verdict = watcher.judge(snapshot, *prove(snapshot))
        proved = verdict is not None and expired in verdict.stuck
        if verdict is None or not proved:
            finding, covered = explain_timeout(snapshot, expired)
            verdict = Verdict([finding], covered, snapshot)
        publish(watcher, verdict, proved=proved)
        return self._noted(actor, wait, expired=True) or wait.expired()

    def _noted(self, actor: Actor, wait: Wait, *, expired: bool) -> EmuError | None:
        this = [self._member.rank, actor.index, actor.turn]
        for note in reversed(self._notes.read("verdict")):
            ends_it = note["proved"] and not self._member.job.launcher_pid
            if (ends_it or (expired and time.monotonic_ns() - note["at"] < _FRESH_NS)) and this in note["waits"]:
                return _error(note, wait)
        return None


def _error(note: Note, wait: Wait) -> EmuError:
    findings = note["findings"] + note["warnings"]
    error = EmuError(render([Finding.from_json(finding) for finding in findings]), wait.code)
    error.findings, error._verdict = findings, note["verdict"]
    return error


@contextlib.contextmanager
def turn_to_judge(job: Job) -> Iterator[bool]:
    """Whether this thread is, for the length of the block, the only one to diagnose."""
    with contextlib.closing(Namespace(job.id)) as space:
        yield space.sit(JUDGE_SEAT)


def publish(watcher: Watcher, verdict: Verdict, *, proved: bool) -> None:
    """A proved verdict ends its waits now, or has the launcher end the job. Another explains them as they expire."""
    job = watcher.job
    findings = verdict.findings
    if not findings:  # a rank failed of an earlier verdict, which is then the cause here too
        findings = [finding for finding in watcher.conclude(verdict) if finding.severity == "error"]
    actors = [actor for actor in verdict.stuck if actor.wait and not actor.wait.fails_with_stream]
    add_note(
        job, "verdict", verdict=str(time.monotonic_ns()), proved=proved,
        findings=[finding.to_json() for finding in findings],
        warnings=[finding.to_json() for finding in lost_signals(watcher.collisions())],
        waits=[(actor.rank, actor.slot, actor.turn) for actor in actors],
    )  # fmt: skip
    if proved:
        job.words[Shared.VERDICTS] = time.monotonic_ns()
        for rank in {actor.rank for actor in actors}:
            for slot in BoardImage.read(job.file(f"board-{rank}")).slots:
                if slot.wait:
                    ring(Uid(slot.wait.bell_job, slot.wait.bell_rank, slot.wait.bell_serial))


def publish_finding(job: Job, finding: Finding) -> str:
    """Report an error that needs no snapshot. The launcher, if any, ends the job. Returns the verdict's name."""
    verdict = time.monotonic_ns()
    add_note(job, "verdict", verdict=str(verdict), proved=True, findings=[finding.to_json()], warnings=[], waits=[])
    job.words[Shared.VERDICTS] = verdict
    return str(verdict)


def note_failure(member: Member, error: BaseException) -> None:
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
    task = error._task if isinstance(error, EmuError) else None
    if task and error.__cause__:  # go on into the kernel or callback
        stack += users_frames(traceback.walk_tb(error.__cause__.__traceback__))
    add_note(
        member.job, "failure", rank=member.rank, what=what[:4000], status=status, stack=stack, task=task,
        gave_up=any(each.code in _HOST_TIMEOUTS for each in ours),
        verdict=next((each._verdict for each in ours if each._verdict), ""),
        follows=next((each._follows for each in ours if each._follows is not None), None),
    )  # fmt: skip
