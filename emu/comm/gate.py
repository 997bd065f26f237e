"""Where the members of a collective meet, so that their calls are compared before any data moves.

The last to arrive decides how many members have work to do. Only those are woken for it; the others sleep on until the
call is done. If the work is little, the last one does it on the spot.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Protocol

from emu.comm.group import Group, GroupWait
from emu.errors import Code
from emu.ipc import libc
from emu.ipc.parking import Sleeper, wake
from emu.ipc.semaphore import Semaphore
from emu.job import roster
from emu.job.board import Limit, WaitKind
from emu.job.roster import ARRIVALS, ARRIVED, BROKEN_BY, PHASE, WORKED, WORKERS, WORKING

_YIELD_NS, _YIELD_BESIDE_WORK_NS, _NAP = 1_000_000, 100_000, 0.05


class Meeting(Protocol):
    def publish(self) -> None:
        """With the lot locked: write this member's call where the others can read it."""

    def decide(self) -> int:
        """With the lot locked, once all have published: how many members are to work. With 0, the call is done."""

    def work(self, workers: int) -> None:
        """Do this member's share."""


class Gate(GroupWait):
    kind = WaitKind.COLLECTIVE
    _is_worker = False

    def __init__(self, group: Group, number: int, site: int, name: int, ident: int) -> None:
        super().__init__(group, site)
        self._number, self.name, self.ident, self.tag = number, name, ident, group.index

    def pass_through(self, meeting: Meeting) -> bool:
        group = self.group
        self._meeting = meeting
        try:
            group.member.block(self)
            if self._is_worker:
                self._work()
                group.member.block(self)
            return True
        finally:
            del self._meeting

    def hurry(self, meeting: Meeting) -> bool:
        """The same on a host thread, but giving up after a moment. ``pass_through`` can go on from there."""
        lot = self.lot
        self._meeting = meeting
        try:
            while True:
                try:
                    if not lot.take(0.001):
                        return False
                    sleepers = self.advance()
                finally:
                    lot.give_if_held()
                if sleepers:
                    wake(sleepers)
                if self._is_worker:
                    self._work()
                elif sleepers is not None:
                    return True
                elif not (self._yield_to_peers() or self._nap()):
                    return False
        finally:
            del self._meeting

    def _yield_to_peers(self) -> bool:
        """Only while the calls are small. Beside a member that has real work, yielding takes half of its core."""
        header, target = self.group.header, self.target
        deadline = time.monotonic_ns() + (_YIELD_BESIDE_WORK_NS if header[WORKERS] else _YIELD_NS)
        while header[PHASE] < target:
            if time.monotonic_ns() > deadline:
                return False
            libc.sched_yield()
        return True

    def _nap(self) -> bool:
        nap = _Nap(self)
        self.group.member.block(nap)
        return nap.succeeded

    def advance(self) -> list[Sleeper] | None:
        group, number = self.group, self._number
        header, row = group.header, group.row
        if header[PHASE] >= 2 * number:
            return []
        if header[BROKEN_BY]:
            raise group.broken()
        sleepers = []
        if row[ARRIVED] < number:
            self._meeting.publish()
            row[ARRIVED] = number
            header[ARRIVALS] = arrivals = header[ARRIVALS] + 1
            if arrivals == group.size:
                header[ARRIVALS] = 0
                workers = header[WORKERS] = header[WORKING] = self._meeting.decide()
                header[PHASE] = 2 * number - bool(workers)
                sleepers = self.lot.unpark_range(0, workers or group.size)
                if not workers:
                    return sleepers
        if header[PHASE] < 2 * number - 1:
            self.target = 2 * number - 1
            return None
        if group.index < header[WORKERS] and row[WORKED] < number:
            self._is_worker = True
            return sleepers
        wake(sleepers)
        self.target = 2 * number
        return None

    def _work(self) -> None:
        group, header = self.group, self.group.header
        self._is_worker = False
        self._meeting.work(header[WORKERS])
        with group.member.holding(self.lot, self.site):
            group.row[WORKED] = self._number
            header[WORKING] -= 1
            if header[WORKING]:
                return
            header[PHASE] = 2 * self._number
            sleepers = self.lot.unpark_range(0, group.size)
        wake(sleepers)

    def awaited(self) -> Iterable[int]:
        return range(self.group.size)

    def describe(self) -> str:
        late = [index for index, at in enumerate(self.group.roster.column(roster.ARRIVED)) if at < self._number]
        return f"call {self._number} on communicator {self.group.name!r}" + (
            f", to which its rank {late[0]} has not come" if late else ""
        )


class _Nap(GroupWait):
    """A hurrying thread's sleep until the gate's next phase. It is over, and no error, when its time is up."""

    kind, code, limit = WaitKind.COLLECTIVE, Code.WAIT_TIMEOUT, Limit.CALLER
    succeeded = False

    def __init__(self, gate: Gate) -> None:
        super().__init__(gate.group, gate.site)
        self._gate = gate
        self.timeout, self.tag, self.name, self.ident = _NAP, gate.tag, gate.name, gate.ident

    def advance(self) -> list[Sleeper] | None:
        header, self.target = self.group.header, self._gate.target
        self.succeeded = header[PHASE] >= self.target
        return [] if self.succeeded or header[BROKEN_BY] else None

    def abandon(self, bell: Semaphore) -> bool:
        super().abandon(bell)
        return True

    def awaited(self) -> Iterable[int]:
        return ()

    def describe(self) -> str:
        return self._gate.describe()
