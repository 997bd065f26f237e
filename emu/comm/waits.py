"""Waits on a communicator's shared state."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from emu.core.waits import ParkedWait
from emu.errors import HcclCode
from emu.evidence.wait_table import TimeoutSource, WaitKind
from emu.ipc.parking import Sleeper

if TYPE_CHECKING:
    from emu.comm.state import CommState

# A lot's tags: a member's index in a collective; that plus TRANSFER_TAGS in a send or recv; and one for connecting.
TRANSFER_TAGS, CONNECT_TAG = 1 << 12, 1 << 13
_HEARTBEAT_NS = 1_000_000_000


class CommWait(ParkedWait):
    """A wait on the communicator's state. It fails if the communicator breaks, or if a peer of another job has gone."""

    timeout_source = TimeoutSource.EXEC
    _posted_at = 0

    def __init__(self, comm_state: CommState, site: int) -> None:
        self.comm_state = comm_state
        self.lot = comm_state.lot
        self.timeout = comm_state.timeout
        self.site = site

    def awaited(self) -> Iterable[int]:
        """The members that it waits for."""
        raise NotImplementedError

    def before_posting(self) -> None:
        self.home = self.comm_state.roster.uid
        self.index = self.comm_state.index
        self._posted_at = time.monotonic_ns()

    def check_peers(self) -> None:
        if time.monotonic_ns() - self._posted_at > _HEARTBEAT_NS:
            self.comm_state.check_heartbeats(self.awaited())


class ConnectWait(CommWait):
    """Until one of the header's counters has counted every member. ``code`` is the vendor's for its timeout."""

    kind = WaitKind.CONNECT
    code = HcclCode.TIMEOUT
    timeout_source = TimeoutSource.CONNECT
    tag = CONNECT_TAG

    def __init__(self, comm_state: CommState, code: str, counter: int) -> None:
        self._counter = counter
        strings = comm_state.rank_context.strings
        super().__init__(comm_state, strings.caller())
        self.name = strings.intern(code)
        self.timeout = comm_state.connect_timeout

    def advance(self) -> list[Sleeper] | None:
        self.target = self.comm_state.size
        return [] if self.comm_state.header[self._counter] >= self.target else None

    def awaited(self) -> Iterable[int]:
        return range(self.comm_state.size)

    def describe(self) -> str:
        return f"the other members of communicator {self.comm_state.name!r}"
