"""Waiting for a stream."""

from __future__ import annotations

from time import monotonic_ns
from typing import TYPE_CHECKING

from emu.core.waits import Wait
from emu.errors import Code
from emu.evidence.wait_table import DONE, WaitKind
from emu.ipc.semaphore import Semaphore

if TYPE_CHECKING:
    from emu.stream.executor import Engine

# After a wait has timed out, the waits behind it may each take as long. Synchronize does not sit those out: it
# raises once the stream has been blocked again for this long.
_STALL_NS = 100_000_000


class Progress(Wait):
    """Until a stream has finished so many tasks."""

    code = Code.STREAM_SYNC_TIMEOUT

    def __init__(self, engine: Engine, kind: WaitKind, count: int, site: int, timeout: float) -> None:
        self._engine, self._count = engine, count
        self.kind, self.site, self.timeout, self.index = kind, site, timeout, engine.actor.index
        self.home = engine.uid
        if kind in (WaitKind.ORDER, WaitKind.FENCE, WaitKind.BLOCK):
            self.code = Code.TASK_TIMEOUT
        self._stalled = (-1, 0)  # the worker's turn, and when we first saw it

    def attempt(self, bell: Semaphore) -> bool:
        engine = self._engine
        engine._sleepers[bell] = self._count  # before the check, or the worker could finish unseen in between
        timed_out = self.kind == WaitKind.STREAM and engine.error and engine.error.code == Code.TASK_TIMEOUT
        if engine.counts[DONE] >= self._count or (timed_out and self._is_stalled()):
            self.abandon(bell)
            return True
        self.target = 0 if timed_out else self._count
        return False

    def _is_stalled(self) -> bool:
        turn, now = self._engine.actor.turn, monotonic_ns()
        if turn != self._stalled[0]:
            self._stalled = (turn, now)
        return bool(turn & 1) and now - self._stalled[1] > _STALL_NS

    def abandon(self, bell: Semaphore) -> bool:
        self._engine._sleepers.pop(bell, None)
        return False

    def describe(self) -> str:
        left = self._count - self._engine.counts[DONE]
        return f"{self._engine} to finish {left} more task{'s' * (left != 1)}"
