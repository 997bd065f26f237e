"""A segment of device memory that many allocations share, so that they cost neither descriptors nor mappings."""

from __future__ import annotations

import bisect
import weakref
from typing import ClassVar

import numpy as np

from emu.core.waits import LOCK_PATIENCE
from emu.evidence.roster import ident_of
from emu.ipc.names import DEVICE_MEMORY, Uid
from emu.ipc.parking import ParkingLot, wake
from emu.ipc.segment import PAGE, Segment, round_up

ARENA_BYTES = 256 << 20  # of address space; only what is allocated is backed
ALIGNMENT = 64


WRITERS_AT, WRITERS = ParkingLot.size, 4093  # a prime, so that evenly spaced flags share no entry
HEADER = round_up(WRITERS_AT + 16 * WRITERS, PAGE)


class Arena:
    """The header starts with the mutex that makes reductions and flags atomic. The rest of it is for flags only."""

    _imported: ClassVar[weakref.WeakValueDictionary[str, Arena]] = weakref.WeakValueDictionary()
    _header_is_backed = False

    def __init__(self, mutex: ParkingLot) -> None:
        self.mutex = mutex
        self.segment = mutex.segment
        self.name, self.address = self.segment.name, self.segment.address
        self.uid = Uid.find(self.name)
        self.ident = ident_of(self.uid)
        self.data = np.frombuffer(self.segment.bytes, np.uint8)

    @classmethod
    def open(cls, name: str) -> Arena:
        return Arena._imported.get(name) or Arena._imported.setdefault(name, Arena(ParkingLot(Segment.open(name))))

    def back_header(self) -> None:
        if not self._header_is_backed:
            self.segment.reserve(0, HEADER)
            self._header_is_backed = True

    def rouse(self, offset: int, nbytes: int) -> None:
        """After a write: have those who wait on a flag in that range look again."""
        lot = self.mutex
        if not lot.is_empty:
            try:
                sleepers = lot.unpark_range(offset - 7, offset + nbytes) if lot.take(LOCK_PATIENCE) else []
            finally:
                lot.give_if_held()
            wake(sleepers)


class OwnArena(Arena):
    """First fit over a sorted list of holes. The caller serializes access."""

    def __init__(self, uid: Uid, at_least: int) -> None:
        size = HEADER + max(ARENA_BYTES, round_up(at_least, PAGE))
        super().__init__(ParkingLot.initialize(Segment.create(f"{DEVICE_MEMORY}{uid}", size, reserve=PAGE)))
        self._holes = [(HEADER, size)]  # start and end

    @property
    def is_empty(self) -> bool:
        return self._holes == [(HEADER, self.segment.size)]

    def take(self, size: int, *, backed: bool = True) -> int | None:
        """The offset of ``size`` bytes, or None if no hole is that large."""
        for index, (start, end) in enumerate(self._holes):
            if end - start >= size:
                if backed:
                    self.segment.reserve(start, size, unused=True)
                self._holes[index : index + 1] = [(start + size, end)] if start + size < end else []
                return start
        return None

    def give_back(self, offset: int, size: int) -> None:
        start, end = offset, offset + size
        first = last = bisect.bisect(self._holes, (start, end))
        if first and self._holes[first - 1][1] == start:
            first -= 1
            start = self._holes[first][0]
        if last < len(self._holes) and self._holes[last][0] == end:
            end = self._holes[last][1]
            last += 1
        self._holes[first:last] = [(start, end)]
        # Only pages that touch this range can have become wholly free.
        start, end = max(start, offset // PAGE * PAGE), min(end, round_up(offset + size, PAGE))
        self.segment.release(start, end - start)
