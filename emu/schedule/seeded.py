"""What is done to tasks on purpose: injected faults, and the delays of a seeded schedule."""

from __future__ import annotations

import functools
import os
import signal
import time
from collections.abc import Callable

from emu.core.rank_context import RankContext
from emu.core.waits import Wait
from emu.errors import AclCode, EmuError
from emu.evidence.roster import digest_of
from emu.evidence.snapshot import Phase
from emu.evidence.sync_trace import ONCE, SyncTrace
from emu.evidence.wait_table import WaitKind
from emu.hang.reader import JobReader, RankSample
from emu.ipc.semaphore import Semaphore
from emu.job.faults import FailedTask, Fault
from emu.job.task_types import TaskType
from emu.stream.executor import StreamExecutor
from emu.stream.tasks import Sleep, Task, Wrapper

_NEVER_HELD = {
    TaskType.NOTIFY_RECORD,
    TaskType.RECORD,
    TaskType.MULTIDEV_RECORD,
    TaskType.WAIT,
    TaskType.USLEEP,
    TaskType.FLAG_WAIT,
    TaskType.FENCE,
}
_HOLD_FOR_HOST, _HOLD_AT_MOST = 0.1, 1.0
_FREE_SECONDS, _SHARE = 2.0, 0.2  # a stream is held this long in all, and after that this share of the time

Step = Callable[[StreamExecutor, "_Prefixed"], bool]  # whether the task is still to run


class Journaled(Wrapper):
    """Made at enqueue. The task comes after whatever its enqueuer has done so far."""

    def __init__(self, task: Task, executor: StreamExecutor, sync_trace: SyncTrace) -> None:
        super().__init__(task)
        self._sync_trace = sync_trace
        self._after = None
        if executor.has_heard != (sync_trace.actor, sync_trace.thread.version):
            self._after = sync_trace.hand_over()
        self._heard = (sync_trace.actor, sync_trace.thread.version)

    def accept(self, executor: StreamExecutor) -> None:
        super().accept(executor)
        executor.has_heard = self._heard

    def run(self, executor: StreamExecutor) -> int | None:
        self._begin()
        self.task.before(self._sync_trace)
        ordinal = self.task.run(executor)
        self.task.after(self._sync_trace)
        return ordinal

    def discard(self) -> None:
        self._begin()
        super().discard()

    def _begin(self) -> None:
        if self._after:
            self._sync_trace.acquire(self._after, ONCE)


class _Prefixed(Wrapper):
    """A task with a step before it."""

    def __init__(self, step: Step, task: Task) -> None:
        super().__init__(task)
        self._step = step

    def run(self, executor: StreamExecutor) -> int | None:
        proceed = False
        try:
            proceed = self._step(executor, self)
        finally:
            if not proceed:
                self.discard()
        return self.task.run(executor) if proceed else None


class Mischief:
    """Called with each task as it is enqueued. The journal goes innermost, so that a dropped task is not in it."""

    def __init__(self, rank_context: RankContext) -> None:
        self._rank_context = rank_context
        self._started = time.monotonic()
        self._held: dict[int, float] = {}  # seconds, by stream

    def __call__(self, task: Task, executor: StreamExecutor) -> Task:
        rank_context = self._rank_context
        if rank_context.sync_trace:
            task = Journaled(task, executor, rank_context.sync_trace)
        if rank_context.faults.waiting and not executor.is_helper:
            for fault in rank_context.faults.due(
                task.type.name.lower(), executor.device_context.device, rank_context.strings.text(task.name)
            ):
                task = _Prefixed(functools.partial(self._strike, fault), task)
        if rank_context.job.settings.seed is not None and task.type not in _NEVER_HELD:
            task = _Prefixed(self._hold, task)
        return task

    def _strike(self, fault: Fault, executor: StreamExecutor, task: _Prefixed) -> bool:
        self._rank_context.faults.fire(fault)
        if fault.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault.kind == "delay":
            Sleep(fault.values["seconds"]).run(executor)
        elif fault.kind == "fail":
            if fault.on_failure:
                fault.on_failure(FailedTask(executor.current_task_id(), executor.id, executor.device_context.device))
            raise EmuError(f"the fault {fault.spec!r} was injected", AclCode.TS_ERROR)
        return fault.kind != "drop"

    def _hold(self, executor: StreamExecutor, task: _Prefixed) -> bool:
        held, started = self._held.get(executor.id, 0.0), time.monotonic()
        if held < _FREE_SECONDS + _SHARE * (started - self._started):
            self._rank_context.block(_Hold(self._rank_context, executor, task.site))
            self._held[executor.id] = held + time.monotonic() - started
        return True


def priority(seed: int, rank: int, stream: int) -> int:
    """Lower runs first. Seeds 2k and 2k + 1 give opposite orders, so between them each stream precedes each other."""
    return digest_of(f"{seed // 2} {rank} {stream}", 8) ^ (2**64 - 1) * (seed % 2)


class _Hold(Wait):
    """Until nothing else in the job can move, and no held stream comes before this one."""

    kind = WaitKind.HELD

    def __init__(self, rank_context: RankContext, executor: StreamExecutor, site: int) -> None:
        self.site = site
        self.ident = priority(rank_context.job.settings.seed or 0, rank_context.rank, executor.id)
        self.retry = 0.0001 * max(4, rank_context.job.size)
        self._me = (rank_context.rank, executor.actor.index)
        self._reader = JobReader(rank_context.job)
        self._since = time.monotonic()
        load = os.getloadavg()[0] / (os.cpu_count() or 1)  # on a busy machine, host code needs longer to catch up
        self._for_host = min(_HOLD_FOR_HOST * max(1.0, load), _HOLD_AT_MOST)

    def attempt(self, semaphore: Semaphore) -> bool:
        held = time.monotonic() - self._since
        behind = moving = False
        samples = self._reader.sample()
        for rank, (phase, wait_table) in enumerate(samples):
            if phase not in (Phase.STARTING, Phase.ALIVE):
                continue
            moving |= not any(slot.wait and not slot.wait.is_task for slot in wait_table.slots)
            for slot in wait_table.slots:
                if wait := slot.wait:
                    if time.monotonic_ns() - wait.since > 0.5e9 * wait.timeout:
                        return True  # we must not be the cause of a timeout
                    behind |= wait.kind == WaitKind.HELD and wait.ident < self.ident
                elif (rank, slot.index_) != self._me:
                    moving |= slot.done < slot.enqueued
        if behind or moving:
            return held > (_HOLD_AT_MOST if behind else self._for_host)
        return held > _HOLD_AT_MOST or self._all_is_quiet(samples)

    def _all_is_quiet(self, samples: list[RankSample]) -> bool:
        """A wait that those showed may have been signalled already, or have ended since."""
        if any(wait.signalled and not wait.is_held for _, wait in self._reader.snapshot().waiting()):
            return False
        pairs = zip(samples, self._reader.sample(), strict=True)
        return all(
            then.phase == now.phase and then.wait_table.raw_slots == now.wait_table.raw_slots for then, now in pairs
        )

    def describe(self) -> str:
        return "its turn in the seeded schedule"
