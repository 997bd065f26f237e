"""Waits on a communicator's shared state."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from emu.core.waits import ParkedWait
from emu.errors import HcclCode
from emu.evidence.wait_table import Limit, WaitKind
from emu.ipc.parking import Sleeper
from emu.ipc.semaphore import Semaphore

if TYPE_CHECKING:
    from emu.comm.state import Group

# A lot's tags: a member's index in a collective; that plus TRANSFER_TAGS in a send or recv; and one for connecting.
TRANSFER_TAGS, CONNECT_TAG = 1 << 12, 1 << 13
_HEARTBEAT_NS = 1_000_000_000


class GroupWait(ParkedWait):
    """A wait on the communicator's state. It fails if that breaks, or if a peer of another job has gone."""

    limit = Limit.EXEC
    _since = 0

    def __init__(self, group: Group, site: int) -> None:
        self.group = group
        self.lot, self.home, self.index, self.timeout, self.site = (
            group.lot,
            group.roster.uid,
            group.index,
            group.timeout,
            site,
        )

    def awaited(self) -> Iterable[int]:
        """The members that it waits for."""
        raise NotImplementedError

    def attempt(self, bell: Semaphore) -> bool:
        if super().attempt(bell):
            return True
        now = time.monotonic_ns()
        if not self._since:
            self._since = now
        elif now - self._since > _HEARTBEAT_NS:
            self.group.check_heartbeats(self.awaited())
        return False


class Connect(GroupWait):
    kind, code, limit, tag = WaitKind.CONNECT, HcclCode.TIMEOUT, Limit.CONNECT, CONNECT_TAG

    def __init__(self, group: Group, code: str, counter: int) -> None:
        self._counter = counter
        texts = group.member.texts
        super().__init__(group, texts.caller())
        self.name = texts.intern(code)
        self.timeout = group.connect_timeout

    def advance(self) -> list[Sleeper] | None:
        self.target = self.group.size
        return [] if self.group.header[self._counter] >= self.target else None

    def awaited(self) -> Iterable[int]:
        return range(self.group.size)

    def describe(self) -> str:
        return f"the other members of communicator {self.group.name!r}"
