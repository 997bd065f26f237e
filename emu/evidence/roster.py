"""A communicator's shared state. It is in this layer so that observers can read it; ``emu.comm`` gives it meaning.

The segment is a parking lot, which guards all that follows it: a header, a row for each member, each member's current
call, the counts of V calls, and a mailbox for each ordered pair. The last two are backed only where used.
"""

from __future__ import annotations

import contextlib
from _blake2 import blake2b  # hashlib would load OpenSSL, which costs every rank a tenth more to start and end
from typing import NamedTuple

from emu.errors import EmuError
from emu.evidence.strings import MAX_NAME_BYTES
from emu.ipc import files
from emu.ipc.names import COMMUNICATOR, Uid, c_string
from emu.ipc.parking import ParkingLot
from emu.ipc.segment import Segment
from emu.topology.model import MAX_RANKS, Placement

# The header's words. JOINED and LINKED count members.
# PHASE is 2n - 1 once all have arrived at call n, and 2n once it is done.
SIZE, JOINED, PHASE, ARRIVALS, SHARERS, WORKING, BROKEN_BY, BROKEN_CODE, VERDICT, IS_MISMATCH, LINKED = range(11)
IN_JOB = 11  # its root info has gone through ``emu.exchange``, so it is meant for the ranks of its job
ROOT_INFO_PREFIX = b"hccl-emu root info 1 "
_HEADER_WORDS = 16 + MAX_NAME_BYTES // 8
# A row's words. WHO is a packed JobRank, and 0 while it is not known which process the member is.
WHO, STATE, PID, SERVER, DEVICE, POD, CONFIG, ARRIVED, WORKED, PROGRESS = range(10)
_ROW_WORDS = 10
ABSENT, PRESENT, DESTROYED = range(3)

CALL_BYTES = 96
MAILBOX_WORDS = 24
_ROWS_AT = ParkingLot.size + 8 * _HEADER_WORDS


def ident_of(*parts: object) -> int:
    """A number that every process derives alike."""
    return digest_of(repr(parts), 7)


def digest_of(text: str, nbytes: int) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=nbytes).digest(), "little")


class JobRank(NamedTuple):
    """Names a member's process. The members of one communicator may be of several jobs."""

    job: int
    rank: int

    def pack(self) -> int:
        return self.job << 32 | self.rank + 1


UNKNOWN_PROCESS = JobRank(0, -1)


def unpack_who(who: int) -> JobRank:
    return JobRank(who >> 32, (who & 0xFFFFFFFF) - 1)


class Member(NamedTuple):
    process: JobRank
    placement: Placement


class _Layout(NamedTuple):
    """Where the parts after the rows start, in bytes."""

    calls: int
    counts: int
    mailboxes: int
    end: int


def _layout(size: int) -> _Layout:
    calls = _ROWS_AT + 8 * _ROW_WORDS * size
    counts = calls + CALL_BYTES * size
    mailboxes = counts + 8 * 4 * size * size
    return _Layout(calls, counts, mailboxes, end=mailboxes + 8 * MAILBOX_WORDS * size * size)


def create_segment(uid: Uid) -> ParkingLot:
    """For a communicator whose size is not known yet."""
    return ParkingLot.initialize(Segment.create(f"{COMMUNICATOR}{uid}", _layout(MAX_RANKS).end, reserve=_ROWS_AT))


def open_segment(uid: Uid) -> ParkingLot:
    return ParkingLot(Segment.open(f"{COMMUNICATOR}{uid}"))


def mark_root_infos(payload: bytes, job: int) -> None:
    """Those of the job that are in the payload of an exchange."""
    for text in payload.split(ROOT_INFO_PREFIX)[1:]:
        with contextlib.suppress(EmuError, ValueError):
            uid = Uid.find(text[:26].decode())
            if uid.job == job:
                open_segment(uid).segment.words[ParkingLot.size // 8 + IN_JOB] = 1


class Roster:
    """One member's views of the segment. Any thread of any member may write through them, but only under ``lot``."""

    def __init__(self, lot: ParkingLot, size: int) -> None:
        self.lot = lot
        self.size = size
        self.uid = Uid.find(lot.segment.name)
        self._bytes = memory = lot.segment.bytes
        self._layout = layout = _layout(size)
        lot.segment.reserve(_ROWS_AT, layout.counts - _ROWS_AT)
        self.header = memory[ParkingLot.size : _ROWS_AT].cast("Q")
        self._rows = memory[_ROWS_AT : layout.calls].cast("Q")
        self.calls = memory[layout.calls : layout.counts]
        self._backed: set[int] = set()  # needs no lock: reserving a range twice does no harm

    def write_name(self, name: str) -> None:
        self._bytes[_ROWS_AT - MAX_NAME_BYTES : _ROWS_AT] = name.encode()[:MAX_NAME_BYTES].ljust(MAX_NAME_BYTES, b"\0")

    def write_member(self, index: int, member: Member) -> None:
        row = self.row(index)
        row[WHO] = member.process.pack()
        row[SERVER] = member.placement.server
        row[DEVICE] = member.placement.device
        row[POD] = member.placement.pod

    def member(self, index: int) -> Member:
        row = self.row(index)
        return Member(unpack_who(row[WHO]), Placement(row[SERVER], row[DEVICE], row[POD]))

    def process(self, index: int) -> JobRank:
        return unpack_who(self.row(index)[WHO])

    def placements(self) -> list[Placement]:
        return list(map(Placement, self.column(SERVER), self.column(DEVICE), self.column(POD)))

    def row(self, member: int) -> memoryview:
        return self._rows[member * _ROW_WORDS : (member + 1) * _ROW_WORDS]

    def column(self, field: int) -> list[int]:
        return self._rows[field::_ROW_WORDS].tolist()

    def counts(self, member: int, *, to_write: bool = False) -> memoryview:
        """Four lists, each with a word for every member."""
        nbytes = 8 * 4 * self.size
        return self._words(self._layout.counts + nbytes * member, nbytes, back=to_write)

    def mailbox(self, sender: int, receiver: int) -> memoryview:
        nbytes = 8 * MAILBOX_WORDS
        return self._words(self._layout.mailboxes + nbytes * (sender * self.size + receiver), nbytes, back=True)

    def _words(self, at: int, length: int, *, back: bool) -> memoryview:
        if back and at not in self._backed:
            self.lot.segment.reserve(at, length)
            self._backed.add(at)
        return self._bytes[at : at + length].cast("Q")


class RosterCopy(NamedTuple):
    """An observer's copy."""

    name: str
    header: list[int]
    rows: list[list[int]]

    @classmethod
    def read(cls, uid: Uid) -> RosterCopy | None:
        """The header is read last. So if it shows a call as unfinished, it was so when the rows were read too."""
        name = f"{COMMUNICATOR}{uid}"
        size = int.from_bytes(files.read(name, ParkingLot.size + 8 * SIZE, 8), "little")
        words = memoryview(files.read(name, _ROWS_AT, 8 * _ROW_WORDS * size)).cast("Q").tolist()
        header = files.read(name, ParkingLot.size, 8 * _HEADER_WORDS)
        if not (header and words):
            return None
        rows = [words[at : at + _ROW_WORDS] for at in range(0, len(words), _ROW_WORDS)]
        return cls(c_string(header[-MAX_NAME_BYTES:]), memoryview(header).cast("Q").tolist(), rows)
