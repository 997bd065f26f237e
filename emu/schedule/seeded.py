"""What is done to tasks on purpose: injected faults, and the delays of a seeded schedule."""

from __future__ import annotations

import functools
import os
import signal
import time
from collections.abc import Callable

from emu.core.rank_context import Member
from emu.core.waits import Wait
from emu.errors import Code, EmuError
from emu.evidence.roster import digest_of
from emu.evidence.snapshot import Phase
from emu.evidence.wait_table import WaitKind
from emu.hang.reader import Glance, Observer
from emu.ipc.semaphore import Semaphore
from emu.job.faults import FailedTask, Fault
from emu.job.task_types import TaskType
from emu.sanitizer.threads import Journaled
from emu.stream.executor import Engine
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

Step = Callable[[Engine, "_Prefixed"], bool]  # whether the task is still to run


class _Prefixed(Wrapper):
    """A task with a step before it."""

    def __init__(self, step: Step, task: Task) -> None:
        super().__init__(task)
        self._step = step

    def run(self, engine: Engine) -> int | None:
        proceed = False
        try:
            proceed = self._step(engine, self)
        finally:
            if not proceed:
                self.discard()
        return self.task.run(engine) if proceed else None


class Mischief:
    """Called with each task as it is enqueued. The journal goes innermost, so that a dropped task is not in it."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._started = time.monotonic()
        self._held: dict[int, float] = {}  # seconds, by stream

    def __call__(self, task: Task, engine: Engine) -> Task:
        member = self._member
        if member.journal:
            task = Journaled(task, engine, member.journal)
        if member.faults.waiting and not engine.is_helper:
            for fault in member.faults.due(task.type.name.lower(), engine.place.device, member.texts.text(task.name)):
                task = _Prefixed(functools.partial(self._strike, fault), task)
        if member.job.settings.seed is not None and task.type not in _NEVER_HELD:
            task = _Prefixed(self._hold, task)
        return task

    def _strike(self, fault: Fault, engine: Engine, task: _Prefixed) -> bool:
        self._member.faults.fire(fault)
        if fault._kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault._kind == "delay":
            Sleep(fault._values["seconds"]).run(engine)
        elif fault._kind == "fail":
            if fault._on_failure:
                fault._on_failure(FailedTask(engine.current_task_id(), engine.id, engine.place.device))
            raise EmuError(f"the fault {fault._spec!r} was injected", Code.TS_ERROR)
        return fault._kind != "drop"

    def _hold(self, engine: Engine, task: _Prefixed) -> bool:
        held, started = self._held.get(engine.id, 0.0), time.monotonic()
        if held < _FREE_SECONDS + _SHARE * (started - self._started):
            self._member.block(_Hold(self._member, engine, task.site))
            self._held[engine.id] = held + time.monotonic() - started
        return True


def priority(seed: int, rank: int, stream: int) -> int:
    """Lower runs first. Seeds 2k and 2k + 1 give opposite orders, so between them each stream precedes each other."""
    return digest_of(f"{seed // 2} {rank} {stream}", 8) ^ (2**64 - 1) * (seed % 2)


class _Hold(Wait):
    """Until nothing else in the job can move, and no held stream comes before this one."""

    kind = WaitKind.HELD

    def __init__(self, member: Member, engine: Engine, site: int) -> None:
        self.site = site
        self.ident = priority(member.job.settings.seed or 0, member.rank, engine.id)
        self.retry = 0.0001 * max(4, member.job.size)
        self._me = (member.rank, engine.actor.index)
        self._observer = Observer(member.job)
        self._since = time.monotonic()
        load = os.getloadavg()[0] / (os.cpu_count() or 1)  # on a busy machine, host code needs longer to catch up
        self._for_host = min(_HOLD_FOR_HOST * max(1.0, load), _HOLD_AT_MOST)

    def attempt(self, bell: Semaphore) -> bool:
        held = time.monotonic() - self._since
        behind = moving = False
        glances = self._observer.glance()
        for rank, (phase, board) in enumerate(glances):
            if phase not in (Phase.STARTING, Phase.ALIVE):
                continue
            moving |= not any(slot.wait and not slot.wait.is_task for slot in board.slots)
            for slot in board.slots:
                if wait := slot.wait:
                    if time.monotonic_ns() - wait.since > 0.5e9 * wait.timeout:
                        return True  # we must not be the cause of a timeout
                    behind |= wait.kind == WaitKind.HELD and wait.ident < self.ident
                elif (rank, slot.index_) != self._me:
                    moving |= slot.done < slot.enqueued
        if behind or moving:
            return held > (_HOLD_AT_MOST if behind else self._for_host)
        return held > _HOLD_AT_MOST or self._all_is_quiet(glances)

    def _all_is_quiet(self, glances: list[Glance]) -> bool:
        """A wait that those showed may have been signalled already, or have ended since."""
        if any(wait.signalled and not wait.is_held for _, wait in self._observer.snapshot().waiting()):
            return False
        pairs = zip(glances, self._observer.glance(), strict=True)
        return all(then.phase == now.phase and then.board.raw_slots == now.board.raw_slots for then, now in pairs)

    def describe(self) -> str:
        return "its turn in the seeded schedule"
