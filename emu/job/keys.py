"""Keys: how one process opens another's memory, notify or event.

A key is ``<unique id>-<kind>``, and names a small segment: the stub's record for that kind, then the terms of the
grant. The exporter removes the name when the object goes, and ids never repeat, so a stale key opens nothing.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple

from emu.errors import Code, EmuError
from emu.ipc import namespace
from emu.ipc.names import DEVICE_MEMORY, EVENT, NOTIFY, MissingName, Uid
from emu.ipc.segment import Segment
from emu.job.job import Job, Row, seat_of
from emu.job.journal import ACQUIRE, KEPT, RELEASE
from emu.job.member import Member
from emu.job.settings import MAX_RANKS

_PREFIXES = {"memory": DEVICE_MEMORY, "notify": NOTIFY, "event": EVENT}
_KEY = r"[0-9a-f]{8}-[0-9a-f]{8}-[0-9a-f]{8}-(memory|notify|event)"
_KEY_IN_BYTES = re.compile(_KEY.encode())

RECORD_BYTES = 512
_IMPORTERS = slice(RECORD_BYTES, RECORD_BYTES + MAX_RANKS)  # a byte for each rank, so that they need no lock
# 32-bit cells; 0 ends the pids.
_RESTRICTED, _IN_JOB, _OUTSIDERS, _CLOSED, _PIDS = range(_IMPORTERS.stop // 4, _IMPORTERS.stop // 4 + 5)


def segment_name(kind: str, uid: Uid) -> str:
    return f"{_PREFIXES[kind]}{uid}-key"


class Grant:
    """The exporter's side of a key."""

    def __init__(self, member: Member, kind: str, record: bytes, allow: Iterable[int] | None) -> None:
        pids = _checked(allow)
        self._journal = member.journal
        self.uid = member.new_uid()
        self.key = f"{self.uid}-{kind}"
        size = 4 * (_PIDS + (0 if pids is None else MAX_RANKS) + 1)
        self.segment = Segment.create(segment_name(kind, self.uid), size)
        self.segment.bytes[: len(record)] = record
        self._cells = self.segment.bytes.cast("I")
        self._cells[_RESTRICTED] = pids is not None
        self.extend(pids)

    def extend(self, allow: Iterable[int] | None) -> str:
        """Export again: the same key, which the pids of ``allow`` may now open too."""
        pids = _checked(allow)
        if (pids is not None) != self.is_restricted:
            first, now = ("with", "without") if pids is None else ("without", "with")
            raise EmuError(f"this was exported {first} allow=, so it cannot also be exported {now} it")
        if pids:
            known = _pids(self._cells)
            added = [pid for pid in pids if pid not in known]
            if len(known) + len(added) > MAX_RANKS:
                raise EmuError(f"a key can allow at most {MAX_RANKS} pids", Code.MEMORY_ALLOCATION)
            for at, pid in enumerate(added, _PIDS + len(known)):
                self._cells[at] = pid
        if self._journal:
            self._journal.add(RELEASE, self.key, KEPT)
        return self.key

    @property
    def is_restricted(self) -> bool:
        return bool(self._cells[_RESTRICTED])

    @property
    def was_opened(self) -> bool:
        return bool(self._cells[_OUTSIDERS]) or any(self.segment.bytes[_IMPORTERS])

    def close(self) -> None:
        """Refuse new importers, but keep the record of the earlier ones."""
        self._cells[_CLOSED] = 1

    def revoke(self) -> None:
        self.segment.unlink()


def open_key(member: Member, kind: str, key: str | bytes) -> Segment:
    """The segment that ``key`` names, if this process may open it."""
    member.check()
    text = key.decode(errors="replace") if isinstance(key, bytes) else key
    match = re.fullmatch(_KEY, text.strip("\0 \t\r\n")) if isinstance(text, str) else None
    if match is None:
        raise EmuError(f"{key!r:.100} is not a key: open_{kind}() takes the string that export() returned")
    if match[1] != kind:
        raise EmuError(f"this key is for open_{match[1]}(), not open_{kind}()")
    uid = Uid.find(match[0])
    ours = uid.job == member.job.id
    exporter = f"rank {uid.rank}" if ours else f"rank {uid.rank} of job {uid.job:08x}"
    try:
        segment = Segment.open(segment_name(kind, uid))
    except MissingName:
        segment = None
    if not (member.job.is_alive(uid.rank) if ours else namespace.is_seated(uid.job, seat_of(uid.rank))):
        error = EmuError(
            f"cannot open this {kind} key: its exporter, {exporter}, has exited or died. "
            "An exporter must stay until its importers are done; end with emu.barrier()"
        )
        error._follows = uid.rank if ours else None
        raise error
    if segment is None:
        raise withdrawn(kind, exporter)
    cells = segment.bytes.cast("I")
    if cells[_CLOSED]:
        raise EmuError(f"cannot open this {kind} key: {exporter} has closed it")
    if cells[_RESTRICTED] and member.row[Row.PID] not in (allowed := _pids(cells)):
        raise EmuError(
            f"cannot open this {kind} key: pid {os.getpid()} is not allowed; "
            f"{exporter} exported it with allow={allowed}"
        )
    if ours:
        segment.bytes[_IMPORTERS][member.rank] = 1
    if not ours or uid.rank != member.rank:
        cells[_IN_JOB if ours else _OUTSIDERS] = 1
    if ours and member.journal:
        member.journal.add(ACQUIRE, match[0], KEPT)
    return segment


def withdrawn(kind: str, exporter: str) -> EmuError:
    verb = "freed" if kind == "memory" else "destroyed"
    return EmuError(f"cannot open this {kind} key: {exporter} has {verb} the {kind}")


def mark_sent_in_job(member: Member, payload: bytes) -> None:
    """Note which of this rank's notify keys travel in an exchange: those are meant for the job's own ranks."""
    for match in _KEY_IN_BYTES.finditer(payload):
        uid = Uid.find(match[0].decode())
        if match[1] == b"notify" and uid[:2] == (member.job.id, member.rank):
            try:
                Segment.open(segment_name("notify", uid)).bytes.cast("I")[_IN_JOB] = 1
            except MissingName:
                continue


class Reach(NamedTuple):
    """Who can use a key."""

    importers: frozenset[int]  # the ranks that have opened it
    openers: frozenset[int]  # those that may
    outsiders: bool  # whether another program has, or might


def reach_of(job: Job, copy: bytes) -> Reach:
    """For an observer, which has a copy of the key's segment."""
    cells = memoryview(copy).cast("I")
    importers = frozenset(rank for rank, opened in enumerate(copy[_IMPORTERS][: job.size]) if opened)
    if cells[_CLOSED]:
        return Reach(importers, importers, bool(cells[_OUTSIDERS]))
    if not cells[_RESTRICTED]:
        # A key that was never seen to reach a rank of this job may be on its way to another.
        return Reach(importers, job.everyone, bool(cells[_OUTSIDERS]) or not cells[_IN_JOB] or job.size == 1)
    allowed, pids = set(_pids(cells)), job.column(Row.PID)
    openers = frozenset(rank for rank, pid in enumerate(pids) if pid in allowed)
    return Reach(importers, openers, bool(cells[_OUTSIDERS]) or not allowed <= {*pids})


def _pids(cells: memoryview) -> list[int]:
    pids = cells[_PIDS:].tolist()
    return pids[: pids.index(0)]


def _checked(allow: Iterable[int] | None) -> list[int] | None:
    if allow is None:
        return None
    pids = list(allow) if isinstance(allow, Iterable) else [0]
    if not all(isinstance(pid, Integral) and 0 < pid < 2**31 for pid in pids):
        raise EmuError(f"allow= takes a list of process ids, such as os.getpid() gives, not {allow!r:.100}")
    return list(dict.fromkeys(map(int, pids)))
