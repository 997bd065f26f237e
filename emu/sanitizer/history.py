"""The accesses to one allocation that a later access could still race with."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from emu.evidence.sync_trace import SIGNAL, WRITE

Clock = list[int]  # by actor: how much of its work is known to be done


class Access(NamedTuple):
    actor: int
    epoch: int
    mode: int
    start: int
    end: int
    site: int
    what: str


def is_before(access: Access, clock: Clock) -> bool:
    return access.actor < len(clock) and access.epoch <= clock[access.actor]


class History:
    """The allocation is cut into pieces. Each keeps its last write, and each actor's last read and reduction since."""

    def __init__(self, start: int, end: int) -> None:
        self._edges = [start, end]
        self._pieces: list[dict[int, Access]] = [{}]  # by 4 * actor + mode; the write by -1, a signal by -2

    def add(self, access: Access, clock: Clock) -> tuple[list[Access], bool]:
        """Returns the earlier accesses that it races with, and whether it reads what was never written."""
        first, last = self._cut(access.start), self._cut(access.end)
        mode, pieces = access.mode, self._pieces[first:last]
        rivals = [
            other
            for piece in pieces
            for other in piece.values()
            if (mode == WRITE or other.mode != mode) and other.actor != access.actor and not is_before(other, clock)
        ]
        if mode == WRITE:
            self._pieces[first:last] = [{-1: access}]
            del self._edges[first + 1 : last]
            return rivals, False
        for piece in pieces:
            piece[4 * access.actor + mode] = access
            if mode == SIGNAL:
                piece[-2] = access
        return rivals, not all(-1 in piece or -2 in piece for piece in pieces)

    def last_write(self, at: int) -> Access | None:
        return self._pieces[bisect.bisect(self._edges, at) - 1].get(-1)

    def _cut(self, at: int) -> int:
        index = bisect.bisect_left(self._edges, at)
        if self._edges[index] != at:
            self._edges.insert(index, at)
            self._pieces.insert(index, dict(self._pieces[index - 1]))
        return index

    def __iter__(self) -> Iterator[Access]:
        return (access for piece in self._pieces for access in piece.values())
