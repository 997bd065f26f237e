"""Taking a snapshot of a job, from any process and without any lock."""

from __future__ import annotations

import os
import signal
import time
from typing import NamedTuple

from emu.evidence.job_events import JobEvent, JobEventReader
from emu.evidence.snapshot import Actor, Failure, Frame, Phase, RankState, Snapshot, TaskInfo
from emu.evidence.strings import Line, parse_line
from emu.evidence.task_log import TaskLogCopy
from emu.evidence.wait_table import SlotRecord, WaitTableCopy
from emu.hang.describe import Describer, released_by
from emu.hang.stacks import dumped_stack
from emu.ipc.names import Uid
from emu.job.job import Job, Row, State
from emu.job.task_types import TaskType

_TASKS_BEFORE, _TASKS_AFTER = 6, 4


class RankSample(NamedTuple):
    """A rank as a single look finds it."""

    phase: Phase
    wait_table: WaitTableCopy


class JobReader:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.job_events = JobEventReader(job)
        self._wait_tables = [job.file(f"waits-{rank}") for rank in range(job.size)]
        self._rows = [job.row(rank) for rank in range(job.size)]
        self._last: list[WaitTableCopy | None] = [None] * job.size

    def sample(self) -> list[RankSample]:
        samples = []
        for rank, name in enumerate(self._wait_tables):
            phase = self._phase(rank)
            wait_table = self._last[rank] = WaitTableCopy.read(name, self._last[rank])
            samples.append(RankSample(phase, wait_table))
        return samples

    def _phase(self, rank: int) -> Phase:
        row = self._rows[rank]
        ended, state = row[Row.ENDED_AT], row[Row.STATE]
        if state == State.FAILED or (ended and row[Row.WAIT_STATUS]):
            return Phase.FAILED
        if state == State.ABSENT:
            return Phase.EXITED if ended else Phase.STARTING
        if state == State.LEFT:
            return Phase.EXITED
        if self.job.is_alive(rank) or row[Row.STATE] != state:
            return Phase.ALIVE
        return Phase.EXITED if ended else Phase.VANISHED

    def snapshot(self) -> Snapshot:
        """The boards are read before and after the counters. A rank that is steady was as shown all along."""
        before = self.sample()
        describer = Describer(self.job)
        ranks = [self._rank(describer, rank, sample) for rank, sample in enumerate(before)]
        for rank, first, second in zip(ranks, before, self.sample(), strict=True):
            rank.steady = first.phase == second.phase and first.wait_table.raw_slots == second.wait_table.raw_slots
        if failed := [rank for rank in ranks if rank.phase == Phase.FAILED]:
            job_events = {job_event["rank"]: job_event for job_event in self.job_events.read("failure")}
            for rank in failed:
                rank.failure = self._failure(rank.rank, job_events.get(rank.rank))
        return Snapshot(ranks)

    def _rank(self, describer: Describer, rank: int, sample: RankSample) -> RankState:
        row, wait_table = self._rows[rank], sample.wait_table
        state = RankState(rank, sample.phase, row[Row.PID] or row[Row.CHILD_PID] or None, usage=wait_table.usage())
        state.has_free_thread = wait_table.free_threads != 0
        if state.is_gone:
            ended = row[Row.LEFT_AT] or row[Row.ENDED_AT]
            state.ended_ago = (time.monotonic_ns() - ended) / 1e9 if ended else 0
            state.status_pending = bool(row[Row.CHILD_PID]) and not row[Row.ENDED_AT]
        for slot in wait_table.slots:
            if (owner := slot.owner) and (owner.block < 0 or slot.done < slot.enqueued):
                actor = Actor(rank, slot.index_, slot.turn, thread=owner.thread)
                if owner.stream >= 0:
                    actor.stream, actor.device = owner.stream, owner.device
                    actor.block = (owner.parent, owner.block) if owner.block >= 0 else None
                    actor.name = describer.strings[rank].text(owner.name)
                    actor.pending, actor.finished = slot.enqueued - slot.done, slot.done
                    if slot.error_text:
                        strings = describer.strings[rank]
                        actor.error = TaskInfo(
                            f"has a task that failed: {strings.text(slot.error_text)}", strings.line(slot.error_site)
                        )
                if slot.wait and (state.phase == Phase.FAILED or not state.is_gone):
                    actor.wait = describer.wait(rank, slot, wait_table.slots)
                if actor.wait or actor.stream is not None:
                    state.actors.append(actor)
        return state

    def add_tasks(self, snapshot: Snapshot) -> None:
        """Read the task logs, which the proof does not need but its explanation does."""
        describer = Describer(self.job)
        for rank, wait_table in zip(snapshot.ranks, self._last, strict=True):
            for actor in rank.actors:
                if wait_table and actor.stream is not None:
                    self._add_tasks(describer, actor, wait_table.slots[actor.slot])

    def _add_tasks(self, describer: Describer, actor: Actor, slot: SlotRecord) -> None:
        if slot.owner is None or slot.owner.stream != actor.stream:
            return
        log = TaskLogCopy.read(Uid(self.job.id, actor.rank, slot.owner.log))
        head, end = actor.finished, actor.finished + actor.pending
        for position in range(max(0, head - _TASKS_BEFORE), min(end, head + 1 + _TASKS_AFTER)):
            if entry := log.entry(position):
                done = "failed" if entry.code else "done"
                state = done if position < head else "current" if position == head else "queued"
                actor.tasks.append(describer.task(actor.rank, entry, state))
        for (ident, kind), position in log.first_of_each(head + bool(actor.wait), end).items():
            actor.has_callback |= kind == TaskType.CALLBACK_FUNC
            if (resource := released_by(ident, kind)) and (entry := log.entry(position)):
                actor.releases[resource] = describer.task(actor.rank, entry, "queued")

    def _failure(self, rank: int, job_event: JobEvent | None) -> Failure:
        row = self._rows[rank]
        status = os.waitstatus_to_exitcode(row[Row.WAIT_STATUS]) if row[Row.ENDED_AT] else 0
        failure = Failure(f"exited with status {status}" if status else "failed", status or 1)
        failure.at = row[Row.LEFT_AT] or row[Row.ENDED_AT]
        if status < 0:
            name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
            failure.what, failure.status = f"was killed by {name}", 128 - status
            failure.stack = dumped_stack(self.job, rank, fatal=True)
        for returned in self.job_events.read("returned"):
            if returned["rank"] == rank:
                failure.last_error = TaskInfo(
                    f"last got an error here: {returned['what']}", parse_line(returned["site"])
                )
        if job_event:
            failure.what, failure.verdict, failure.follows = (
                job_event["what"],
                job_event["verdict"],
                job_event["follows"],
            )
            failure.gave_up = job_event["gave_up"]
            failure.stack = [Frame(*frame) for frame in job_event["stack"]]
            failure.status = job_event["status"] or failure.status
            if task := job_event["task"]:
                failure.task = (task[0], task[1], Line(*task[2]) if task[2] else None)
        return failure
