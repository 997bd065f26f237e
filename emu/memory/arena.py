"""A segment of device memory that many allocations share, so that they cost neither descriptors nor mappings."""

from __future__ import annotations

import weakref
from typing import ClassVar

import numpy as np

from emu.core.waits import LOCK_PATIENCE
from emu.errors import EmuError
from emu.evidence.roster import ident_of
from emu.ipc.names import DEVICE_MEMORY, Uid
from emu.ipc.parking import ParkingLot, wake
from emu.ipc.segment import PAGE, Segment, round_up
from emu.memory.holes import Holes

ARENA_BYTES = 256 << 20  # of address space; only what is allocated is backed
ALIGNMENT = 64


WRITERS_AT, WRITERS = ParkingLot.size, 4093  # a prime, so that evenly spaced flags share no entry
HEADER = round_up(WRITERS_AT + 16 * WRITERS, PAGE)


class Arena:
    """A mapping of any process's arena. Any thread may use it.

    The header starts with the mutex that makes reductions and flags atomic. The rest of the header is for flags only.
    """

    _imported: ClassVar[weakref.WeakValueDictionary[str, Arena]] = weakref.WeakValueDictionary()
    _header_is_backed = False

    def __init__(self, mutex: ParkingLot) -> None:
        self.mutex = mutex
        self.segment = mutex.segment
        self.name = self.segment.name
        self.address = self.segment.address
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

    def wake_flag_waiters(self, offset: int, nbytes: int) -> None:
        """After a write: have those who wait on a flag in that range look again."""
        lot = self.mutex
        if lot.is_empty or not lot.take(LOCK_PATIENCE):
            return
        try:
            sleepers = lot.unpark_range(offset - 7, offset + nbytes)
        finally:
            lot.give()
        wake(sleepers)


class OwnArena(Arena):
    """An arena of this process, which hands out its ranges. The caller serializes access.

    Addresses and pages are given back separately, since freed addresses may have to wait in quarantine.
    """

    def __init__(self, uid: Uid, at_least: int) -> None:
        size = HEADER + max(ARENA_BYTES, round_up(at_least, PAGE))
        super().__init__(ParkingLot.initialize(Segment.create(f"{DEVICE_MEMORY}{uid}", size, reserve=PAGE)))
        self._holes = Holes(HEADER, size)
        self._page_users: dict[int, int] = {}  # for each page in which allocations start or end, how many do

    @property
    def is_empty(self) -> bool:
        return self._holes.is_all_free

    def take(self, size: int, *, backed: bool = True) -> int | None:
        """The offset of ``size`` bytes, or None if no hole is that large."""
        offset = self._holes.take(size)
        if offset is None:
            return None
        if backed:
            try:
                self.segment.reserve(offset, size, unused=True)
            except EmuError:
                self._holes.give_back(offset, size)
                raise
        for page in _edge_pages(offset, size):
            self._page_users[page] = self._page_users.get(page, 0) + 1
        return offset

    def give_back_pages(self, offset: int, size: int) -> None:
        """An allocation has ended."""
        for page in _edge_pages(offset, size):
            self._page_users[page] -= 1
            if not self._page_users[page]:
                del self._page_users[page]
        self.release_unused_pages(offset, size)

    def release_unused_pages(self, offset: int, size: int) -> None:
        first = offset // PAGE
        last = (offset + size - 1) // PAGE
        if first in self._page_users:
            first += 1
        if last in self._page_users:
            last -= 1
        self.segment.release(first * PAGE, (last + 1 - first) * PAGE)

    def give_back_addresses(self, offset: int, size: int) -> None:
        self._holes.give_back(offset, size)


def _edge_pages(offset: int, size: int) -> set[int]:
    return {offset // PAGE, (offset + size - 1) // PAGE}
