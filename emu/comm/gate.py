"""Where the members of a collective meet, so that their calls are compared before any data moves.

The last to arrive decides how many members have work to do. Only those are woken for it; the others sleep on until the
call is done. If the work is little, the last one does it on the spot.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from emu.comm.group import Group, GroupWait
from emu.ipc.parking import Sleeper, wake
from emu.job import roster
from emu.job.board import WaitKind
from emu.job.roster import ARRIVALS, ARRIVED, BROKEN_BY, PHASE, WORKED, WORKERS, WORKING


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

    def pass_through(self, meeting: Meeting) -> None:
        group = self.group
        self._meeting = meeting
        try:
            group.member.block(self)
            if self._is_worker:
                meeting.work(group.header[WORKERS])
                self._finish_work()
                self._is_worker = False
                group.member.block(self)
        finally:
            del self._meeting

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

    def _finish_work(self) -> None:
        group, header = self.group, self.group.header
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
