"""What each kind of posted wait, and each task, means to the diagnosis. A new primitive adds its rows here."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from emu.evidence.snapshot import TaskInfo, WaitInfo
from emu.evidence.strings import StringTableReader
from emu.evidence.task_log import QUEUE_DEPTH, TaskRecord
from emu.evidence.wait_table import PostedWait, SlotRecord, TimeoutSource, WaitKind, counter_home
from emu.hang.describe_comm import CommDescriber
from emu.hang.describe_flag import FlagDescriber
from emu.hang.sites import at
from emu.ipc import files
from emu.job import keys
from emu.job.job import Job, Row, Shared
from emu.job.task_types import TaskType
from emu.notify import pool
from emu.notify.event import read_lane
from emu.report.findings import agree, name_ranks

_TASKS = {
    TaskType.MEMCPY: "copy",
    TaskType.RECORD: "record event",
    TaskType.MULTIDEV_RECORD: "record event",
    TaskType.WAIT: "wait on event",
    TaskType.REDUCE: "reduce",
    TaskType.USLEEP: "sleep",
    TaskType.NOTIFY_RECORD: "record notify",
    TaskType.NOTIFY_WAIT: "wait on notify",
    TaskType.RDMA_SEND: "RDMA send",
    TaskType.CALLBACK_FUNC: "callback",
    TaskType.KERNEL: "kernel",
    TaskType.COLLECTIVE: "collective",
    TaskType.SEND: "send",
    TaskType.RECV: "recv",
    TaskType.BATCH_SEND_RECV: "batch_send_recv",
    TaskType.MEMSET: "memset",
    TaskType.FLAG_WRITE: "write",
    TaskType.FLAG_WAIT: "wait on",
    TaskType.FENCE: "fence",
    TaskType.AIV_KERNEL: "AIV kernel",
    TaskType.AIV_BLOCK: "AIV kernel",
}
_UNQUOTED = (TaskType.SEND, TaskType.RECV, TaskType.FLAG_WRITE, TaskType.FLAG_WAIT)
_LIMITS: dict[int, str] = {
    TimeoutSource.NOTIFY: "the job's notify timeout, with --notify-timeout or EMU_NOTIFY_TIMEOUT",
    TimeoutSource.EXEC: "the execution timeout, with HCCL_EXEC_TIMEOUT",
    TimeoutSource.CONNECT: "the connect timeout, with HCCL_CONNECT_TIMEOUT",
    TimeoutSource.HCOMM: "HCOMM's default timeout, with its setter",
    TimeoutSource.LAUNCH: "the launch's timeout, or HCCL_EXEC_TIMEOUT",
}
_RELEASES: dict[int, WaitKind] = {
    TaskType.NOTIFY_RECORD: WaitKind.NOTIFY,
    TaskType.NOTIFY_WAIT: WaitKind.NOTIFY_CLEAR,
    TaskType.COLLECTIVE: WaitKind.COLLECTIVE,
    TaskType.SEND: WaitKind.TRANSFER,
    TaskType.RECV: WaitKind.TRANSFER,
    TaskType.FLAG_WRITE: WaitKind.FLAG,
}


def resource_of(ident: int, kind: int) -> int:
    return ident << 8 | kind


def released_by(ident: int, task_type: int) -> int:
    """The resource whose waits a task ends, or 0."""
    return resource_of(ident, _RELEASES[task_type]) if task_type in _RELEASES else 0


class Describer:
    """For one snapshot: each counter must be read after the board that shows the wait for it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.strings = [StringTableReader(job.file(f"strings-{rank}")) for rank in range(job.size)]
        self._flags = FlagDescriber(job, self.strings)
        self._comms = CommDescriber(job)
        self._missing: dict[int, frozenset[int]] = {}

    def task(self, rank: int, entry: TaskRecord, state: str) -> TaskInfo:
        name = self.strings[rank].text(entry.name)
        shown = name if entry.type in _UNQUOTED else repr(name)
        return TaskInfo(
            name if entry.type == TaskType.COLLECTIVE else _TASKS[TaskType(entry.type)] + f" {shown}" * bool(name),
            self.strings[rank].line(entry.site),
            state,
        )

    def wait(self, rank: int, slot: SlotRecord, slots: list[SlotRecord]) -> WaitInfo:
        posted = slot.wait
        assert posted and slot.owner
        wait = WaitInfo(
            "", self.strings[rank].line(posted.site), (time.monotonic_ns() - posted.since) / 1e9, posted.timeout
        )
        wait.may_expire = posted.timeout < math.inf and not (posted.is_task or posted.timeout_source)
        wait.timeout_origin = _LIMITS.get(posted.timeout_source) or f"the timeout= of the wait{at(wait.line)}"
        _WAITS[posted.kind](self, wait, rank, posted, slots)
        wait.signalled |= not posted.target
        return wait

    def _notify(self, wait: WaitInfo, rank: int, posted: PostedWait, slots: list[SlotRecord]) -> None:
        name, home = self.strings[rank].text(posted.name), counter_home(posted)
        label = f"notify {name!r}" if name else f"notify {posted.index_}"
        recording = posted.kind == WaitKind.NOTIFY_CLEAR
        wait.what = f"cannot record {label}, which is still set" if recording else f"waits on {label}"
        wait.lacks = "consume the last record" if recording else "record it"
        wait.resource = resource_of(posted.ident, posted.kind)
        if home.job != self.job.id:
            wait.outsiders, wait.facts = True, [f"it belongs to job {home.job:08x}"]
            return
        facts = pool.read_facts(home, posted.index_)
        if facts is None or facts[pool.IDENT] != posted.ident:
            wait.signalled = True  # destroyed, which ends the wait
            return
        wait.signalled = facts[pool.WAITS if recording else pool.RECORDS] >= posted.target
        importers = frozenset(pool.importers(facts)) - {home.rank}
        openers, wait.outsiders = self._could_open(posted, facts)
        # Whoever has the key can do either: record, or select the owner's device and wait. The owner can destroy it.
        wait.any_of = openers if openers is self.job.everyone else openers | importers | {home.rank}
        last = pool.Recorder.unpack(facts[pool.RECORDER])
        if facts[pool.RECORDS] and last.job == self.job.id:
            wait.last_act = (last.rank, self.strings[last.rank].line(facts[pool.RECORD_SITE]))
        if recording:
            wait.expected = frozenset({home.rank})
        elif wait.last_act and wait.last_act[0] == home.rank:
            wait.expected = importers | {home.rank}
        elif importers or facts[pool.OUTSIDERS]:
            wait.expected = importers
        else:
            wait.expected = openers - {home.rank} or frozenset(() if wait.outsiders else {home.rank})
        wait.facts = _notify_facts(wait, home.rank, importers, facts, waits=facts[pool.WAITS] + (not recording))
        if recording:
            wait.last_act = None

    def _could_open(self, posted: PostedWait, facts: tuple[int, ...]) -> tuple[frozenset[int], bool]:
        """The ranks that may open the notify's key, and whether another program has or might."""
        outsiders = bool(facts[pool.OUTSIDERS])
        if not facts[pool.KEY]:
            return frozenset(), False
        data = files.read(keys.segment_name("notify", counter_home(posted)._replace(serial=facts[pool.KEY] - 1)))
        if not data:  # its owner has gone, so nobody can open it any more
            return frozenset(), outsiders
        reach = keys.reach_of(self.job, data)
        return reach.openers, outsiders or reach.outsiders

    def _event(self, wait: WaitInfo, rank: int, posted: PostedWait, slots: list[SlotRecord]) -> None:
        name = self.strings[rank].text(posted.name)
        wait.what = f"waits on event {name!r}" if name else "waits on an event"
        lane = read_lane(counter_home(posted), posted.index_)
        if lane is None or lane[0].job != self.job.id:
            wait.outsiders, wait.facts = True, ["another job is to record it"]
            return
        recorder, completed = lane
        wait.signalled = completed >= posted.target
        wait.stream = (recorder.rank, recorder.stream)
        wait.facts = [f"its record is queued on rank {recorder.rank}, stream {recorder.stream}"]

    def _stream(self, wait: WaitInfo, rank: int, posted: PostedWait, slots: list[SlotRecord]) -> None:
        slot = slots[posted.index_]
        if slot.owner is None or slot.owner.log != posted.serial:  # destroyed, which ends the wait
            wait.what, wait.signalled = "waits for a stream", True
            return
        wait.stream = (rank, slot.owner.stream)
        wait.signalled = slot.done >= posted.target
        wait.fails_with_stream = posted.kind == WaitKind.STREAM
        if posted.kind == WaitKind.QUEUE:
            wait.what = f"waits for room in the queue of stream {slot.owner.stream}"
            wait.advice = f"A stream holds {QUEUE_DEPTH} tasks, so one thread cannot get further ahead than that."
        elif posted.kind == WaitKind.FENCE:
            wait.what = f"waits for a channel's non-blocking transfers, on stream {slot.owner.stream}"
        elif posted.kind == WaitKind.BLOCK:
            wait.what, wait.is_relay = f"waits for its kernel's block {slot.owner.block}", slot.wait is not None
        elif posted.kind == WaitKind.ORDER:
            wait.what = f"waits for the communicator's previous call, on stream {slot.owner.stream}"
        else:
            wait.what = f"waits for stream {slot.owner.stream}" + ("" if wait.line else ", at exit")

    def _exchange(self, wait: WaitInfo, rank: int, posted: PostedWait, slots: list[SlotRecord]) -> None:
        if posted.target not in self._missing:
            arrived = enumerate(self.job.column(Row.ARRIVED))
            self._missing[posted.target] = frozenset(rank for rank, number in arrived if number < posted.target)
        wait.what = f"waits in emu.{WaitKind(posted.kind).name.lower()}()"
        wait.all_of = self._missing[posted.target]
        wait.signalled = not wait.all_of or self.job.words[Shared.ROUNDS] >= posted.target
        if not wait.signalled:
            wait.facts = [f"{agree(wait.all_of, 'has', 'have')} not reached it (call {posted.target} of the job)"]

    def _comm(self, wait: WaitInfo, rank: int, posted: PostedWait, slots: list[SlotRecord]) -> None:
        wait.resource = resource_of(posted.ident, posted.kind)
        self._comms.describe(wait, posted, self.strings[rank].text(posted.name))

    def _flag(self, wait: WaitInfo, rank: int, posted: PostedWait, slots: list[SlotRecord]) -> None:
        wait.resource = resource_of(posted.ident, posted.kind)
        self._flags.describe(wait, rank, posted)

    def _lock(self, wait: WaitInfo, rank: int, posted: PostedWait, slots: list[SlotRecord]) -> None:
        wait.what = "waits for a lock of the emulator's"

    def _held(self, wait: WaitInfo, rank: int, posted: PostedWait, slots: list[SlotRecord]) -> None:
        wait.what, wait.is_held = "is held back by the seed", True


def _notify_facts(
    wait: WaitInfo, owner: int, importers: frozenset[int], facts: tuple[int, ...], waits: int
) -> list[str]:
    counts = f"waits {waits}, records {facts[pool.RECORDS] + facts[pool.MERGED]}"
    if facts[pool.MERGED]:
        counts += f", of which {facts[pool.MERGED]} merged into an earlier one"
    if importers:
        reach = f"{'only ' * (len(importers) == 1)}{name_ranks(importers)} imported it"
    else:
        reach = "no rank has imported it" if facts[pool.KEY] else "it was never exported"
    if facts[pool.OUTSIDERS]:
        reach += "; another job has it open"
    lines = [f"{counts}; rank {owner} owns it; {reach}"]
    if wait.last_act:
        lines.append(f"rank {wait.last_act[0]} last recorded it{at(wait.last_act[1])}")
    return lines


_WAITS: dict[int, Callable[[Describer, WaitInfo, int, PostedWait, list[SlotRecord]], None]] = {
    WaitKind.NOTIFY: Describer._notify,
    WaitKind.NOTIFY_CLEAR: Describer._notify,
    WaitKind.EVENT: Describer._event,
    WaitKind.STREAM: Describer._stream,
    WaitKind.QUEUE: Describer._stream,
    WaitKind.EXCHANGE: Describer._exchange,
    WaitKind.BARRIER: Describer._exchange,
    WaitKind.FLAG: Describer._flag,
    WaitKind.LOCK: Describer._lock,
    WaitKind.HELD: Describer._held,
    WaitKind.FENCE: Describer._stream,
    WaitKind.BLOCK: Describer._stream,
    WaitKind.OFFER: Describer._comm,
    WaitKind.ORDER: Describer._stream,
    WaitKind.CONNECT: Describer._comm,
    WaitKind.COLLECTIVE: Describer._comm,
    WaitKind.TRANSFER: Describer._comm,
}
