"""Flags: words of device memory that a stream or a core can block on until they hold some value.

Waiters sleep in the arena's parking lot. A write wakes those of the words that it covers; a collective's does not, so
they look again every two seconds. The arena also keeps who last wrote each flag, for reports.
"""

import operator
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from emu.ipc import files
from emu.ipc.names import DEVICE_MEMORY, Uid
from emu.ipc.parking import ParkingLot, Sleeper, is_parked, wake
from emu.job.board import Posted, WaitKind, counter_home
from emu.job.journal import ACCESS, OBSERVE, RELEASE, SIGNAL, STANDING, Journal
from emu.job.waits import ParkedWait
from emu.memory.arena import WRITERS, WRITERS_AT
from emu.memory.buffer import Buffer

_WRITER = struct.Struct("<IIHhI")  # a stamp, job, rank + 1, block, site
NO_BLOCK = -1


class Until(IntEnum):
    EQUAL = 0
    AT_LEAST = 1
    ABOVE = 2
    BELOW = 3
    NOT_BEHIND = 4  # at least, for a 64-bit counter that may wrap
    ANY_BIT = 5
    ALL_BITS = 6
    A_CLEAR_BIT = 7  # some bit is clear in both


_TESTS: dict[int, tuple[str, Callable[[int, int], object]]] = {
    Until.EQUAL: ("equal {}", operator.eq),
    Until.AT_LEAST: ("be at least {}", operator.ge),
    Until.ABOVE: ("be above {}", operator.gt),
    Until.BELOW: ("be below {}", operator.lt),
    Until.NOT_BEHIND: ("be at least {}", lambda seen, wanted: (seen - wanted) % 2**64 < 2**63),
    Until.ANY_BIT: ("have a bit of {:#x}", operator.and_),
    Until.ALL_BITS: ("have all bits of {:#x}", lambda seen, wanted: seen & wanted == wanted),
    Until.A_CLEAR_BIT: ("have a clear bit outside {:#x}", lambda seen, wanted: seen | wanted != 2**64 - 1),
}
_FORMATS = "BiIQ"


class Writer(NamedTuple):
    job: int
    rank: int
    block: int
    site: int


class Flag:
    """One element of an integer buffer. ``label`` is what reports call it."""

    __slots__ = ("arena", "format", "ident", "label", "member", "offset", "region")

    def __init__(self, buffer: Buffer, label: str = "", *, format: str = "Q") -> None:
        self.region = region = buffer._region
        self.arena, self.member = region.arena, region.place.member
        self.offset, self.format, self.label = buffer._offset, format, label
        self.ident = (self.arena.ident + self.offset) & 2**56 - 1
        self.arena.back_header()
        if region.unbacked:
            region.back(self.offset, 1)

    def read(self) -> int:
        """With the lot locked."""
        self.region.check()
        value: int = struct.unpack_from(self.format, self.arena.segment.bytes, self.offset)[0]
        return value

    def peek(self, site: int = 0) -> int:
        with self.member.holding(self.arena.mutex, site):
            return self.read()

    def update(self, change: Callable[[int], int], site: int, block: int = NO_BLOCK) -> None:
        """Replace the value, in one step."""
        lot = self.arena.mutex
        try:
            if not lot.take(0):
                self.member.lock(lot, site)
            sleepers = self.store(change(self.read()), site, block)
        finally:
            lot.give_if_held()
        wake(sleepers)

    def store(self, value: int, site: int, block: int) -> list[Sleeper]:
        """With the lot locked. The value wraps. Returns whom to wake."""
        memory, member, offset = self.arena.segment.bytes, self.member, self.offset
        size = struct.calcsize(self.format)
        memory[offset : offset + size] = (value % 256**size).to_bytes(size, "little")
        _WRITER.pack_into(
            memory, _writer_at(offset), _stamp(offset, self.read()), member.job.id, member.rank + 1, block, site
        )
        return self.arena.mutex.unpark(offset)

    def note_write(self, journal: Journal, site: int) -> None:
        journal.add(ACCESS, site, "a flag write", (self._range(),))
        journal.add(RELEASE, (self.region.ident, self.offset), STANDING)

    def note_seen(self, journal: Journal) -> None:
        journal.add(OBSERVE, self.region.ident, self.offset)

    def _range(self) -> tuple[int, int, int, int, int]:
        return self.region.ident, self.region.handle, self.offset, self.offset + struct.calcsize(self.format), SIGNAL

    def __str__(self) -> str:
        return self.label or f"the word at byte {self.offset - self.region.offset} of {self.region}"


class FlagWait(ParkedWait):
    """With ``clears``, the flag is zeroed as the wait ends. ``writer`` is the rank that is meant to end it."""

    kind = WaitKind.FLAG
    ordinal = 0

    def __init__(
        self, flag: Flag, until: Until, wanted: int, site: int, timeout: float, *, clears: bool = False,
        writer: int | None = None, is_tag: bool = False,
    ) -> None:  # fmt: skip
        self._flag, self._test, self._wanted, self._clears = flag, _TESTS[until], wanted, clears
        self.lot, self.home, self.ident = flag.arena.mutex, flag.arena.uid, flag.ident
        self.tag = self.offset = flag.offset
        self.value = wanted % 2**64
        self.index = until | _FORMATS.index(flag.format) << 4 | is_tag << 7 | (0 if writer is None else writer + 1) << 8
        self.site, self.timeout = site, timeout

    def advance(self) -> list[Sleeper] | None:
        flag = self._flag
        if self._test[1](flag.read(), self._wanted):
            return flag.store(0, self.site, NO_BLOCK) if self._clears else []
        if not self.target:
            self.target, self.name = 1, self.name or flag.member.texts.intern(str(flag))
        return None

    def before(self, journal: Journal) -> None:
        """A wait orders nothing until it is over."""

    def after(self, journal: Journal) -> None:
        self._flag.note_seen(journal)

    def describe(self) -> str:
        return f"{self._flag} to {self._test[0].format(self._wanted)}"


class Seen(NamedTuple):
    """What an observer finds of a posted wait."""

    until: Until
    wanted: int
    value: int
    is_over: bool
    meant: int | None  # the rank that is to write it, if the waiter knows
    is_tag: bool  # what is wanted is a launch's tag, perhaps shifted to make room for a count
    writer: Writer | None

    @property
    def condition(self) -> str:
        return _TESTS[self.until][0].format(self.wanted)


def observe(posted: Posted) -> Seen | None:
    """Values can fall again, so a wait also counts as over if its sleeper has left the lot."""
    name, until, format = (
        f"{DEVICE_MEMORY}{counter_home(posted)}",
        posted.index_ & 15,
        _FORMATS[posted.index_ >> 4 & 7],
    )
    word = files.read(name, posted.offset, struct.calcsize(format))
    entry, lot = files.read(name, _writer_at(posted.offset), _WRITER.size), files.read(name, 0, ParkingLot.size)
    if not (word and entry and lot):
        return None
    value, wanted = struct.unpack(format, word)[0], struct.unpack_from(format, posted.value.to_bytes(8, "little"))[0]
    bell = Uid(posted.bell_job, posted.bell_rank, posted.bell_serial)
    stamp, job, rank, block, site = _WRITER.unpack(entry)
    return Seen(
        Until(until), wanted, value, bool(_TESTS[until][1](value, wanted)) or not is_parked(lot, bell),
        (posted.index_ >> 8) - 1 if posted.index_ >> 8 else None, bool(posted.index_ & 128),
        Writer(job, rank - 1, block, site) if rank and stamp == _stamp(posted.offset, value) else None,
    )  # fmt: skip


def _stamp(offset: int, value: int) -> int:
    """So that an entry does not count for another word, or once a copy has changed this one."""
    return (offset // 4 + value * 0x9E3779B1) & 0xFFFFFFFF


def _writer_at(offset: int) -> int:
    return WRITERS_AT + _WRITER.size * (offset // 4 % WRITERS)
