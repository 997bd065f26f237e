"""Waiting for a stream."""

from __future__ import annotations

from time import monotonic_ns
from typing import TYPE_CHECKING

from emu.core.waits import Wait
from emu.errors import AclCode
from emu.evidence.wait_table import DONE, WaitKind
from emu.ipc.semaphore import Semaphore

if TYPE_CHECKING:
    from emu.stream.executor import StreamExecutor

# After a wait has timed out, the waits behind it may each take as long. Synchronize does not sit those out: it
# raises once the stream has been blocked again for this long.
_STALL_NS = 100_000_000


class StreamWait(Wait):
    """Until a stream has finished so many tasks."""

    code = AclCode.STREAM_SYNC_TIMEOUT

    def __init__(self, executor: StreamExecutor, kind: WaitKind, count: int, site: int, timeout: float) -> None:
        self.executor, self._count = executor, count
        self.kind, self.site, self.timeout, self.index = kind, site, timeout, executor.actor.index
        self.home = executor.uid
        if kind in (WaitKind.ORDER, WaitKind.FENCE, WaitKind.BLOCK):
            self.code = AclCode.TASK_TIMEOUT
        self._stalled = (-1, 0)  # the worker's turn, and when we first saw it

    def attempt(self, semaphore: Semaphore) -> bool:
        executor = self.executor
        executor._sleepers[semaphore] = self._count  # before the check, or the worker could finish unseen in between
        timed_out = self.kind == WaitKind.STREAM and executor.error and executor.error.code == AclCode.TASK_TIMEOUT
        if executor.counts[DONE] >= self._count or (timed_out and self._is_stalled()):
            self.abandon(semaphore)
            return True
        self.target = 0 if timed_out else self._count
        return False

    def _is_stalled(self) -> bool:
        turn, now = self.executor.actor.turn, monotonic_ns()
        if turn != self._stalled[0]:
            self._stalled = (turn, now)
        return bool(turn & 1) and now - self._stalled[1] > _STALL_NS

    def abandon(self, semaphore: Semaphore) -> bool:
        self.executor._sleepers.pop(semaphore, None)
        return False

    def describe(self) -> str:
        left = self._count - self.executor.counts[DONE]
        return f"{self.executor} to finish {left} more task{'s' * (left != 1)}"
