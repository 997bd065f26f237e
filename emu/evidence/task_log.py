"""The task log: a ring per stream, written at enqueue and at completion, readable whatever state the rank is in."""

from __future__ import annotations

import contextlib
import io
import struct
import sys
from collections.abc import Iterator
from time import monotonic_ns
from typing import IO, NamedTuple
from zlib import crc32

from emu.errors import EmuError
from emu.evidence.sealed import Sealed
from emu.ipc import files
from emu.ipc.names import EVIDENCE, Uid
from emu.ipc.segment import Segment
from emu.job.task_types import TaskType

QUEUE_DEPTH = 2048
_CHUNK = 128  # entries are backed with memory this many at a time
_RING = QUEUE_DEPTH + 2 * _CHUNK  # every queued task, and at least a chunk of finished ones

_ENQUEUED = Sealed("QQQQIIIIII")
_FINISHED = Sealed("QQQQI")
_ENTRY = _ENQUEUED.size + _FINISHED.size
_IDENT_AND_TYPE = struct.Struct("<16xQ12xI")
_PIECE = struct.Struct("<Q5I")  # in a spill file: the job, a StreamLabel, and how many entries follow


class TaskRecord(NamedTuple):
    position: int  # in its stream, from 0
    enqueued_at: int
    ident: int  # of the notify or event that it signals or waits on, else 0
    nbytes: int
    task_id: int
    type: int
    site: int
    name: int
    trace_args: int = 0  # these two are strings with JSON objects, for a trace
    qos: int = 0
    started_at: int = 0  # the rest is 0 until the task has finished
    finished_at: int = 0
    ordinal: int = 0  # a record and the waits that it released share ident and ordinal
    code: int = 0


class StreamLabel(NamedTuple):
    rank: int
    stream: int
    device: int
    name: int


class TaskLabel(NamedTuple):
    """What the log says of a task. ``name`` and ``trace_args`` are in the string table."""

    type: TaskType
    name: int = 0
    ident: int = 0  # of the notify, event, flag or collective call that the task signals or waits on
    nbytes: int = 0
    trace_args: int = 0  # a JSON object with more facts, for a trace


class TaskLog:
    """The writer of a stream's log. Tasks are entered under the rank's submit lock; only the worker completes them.

    With a ``spill`` file, entries are appended to that before the ring loses them. ``job`` is any number that
    sets them apart from other jobs' there.
    """

    def __init__(self, uid: Uid, label: StreamLabel, spill: str, job: int) -> None:
        self.uid = uid
        self._label = label
        self._spill_path = spill
        self._job = job
        self._segment = Segment.create(f"{EVIDENCE}{uid}", _RING * _ENTRY, reserve=0, lasting=True)
        self._bytes = self._segment.bytes
        self.backed = 0  # entries before this position have memory

    def back(self, position: int) -> None:
        """Make sure of memory for the entry at ``position``."""
        while self.backed <= position:
            self._segment.reserve(self.backed * _ENTRY, _CHUNK * _ENTRY)
            self.backed = self.backed + _CHUNK if self.backed + _CHUNK < _RING else sys.maxsize

    def enqueued(self, position: int, task_id: int, site: int, label: TaskLabel, qos: int) -> None:
        if position >= self.backed:
            try:
                self.back(position)
            except EmuError:  # the task runs unlogged, and the next submit says that /dev/shm is full
                return
        at = position % _RING * _ENTRY
        if position % _CHUNK == 0 and position >= _RING:
            self._spill(at, _CHUNK)
        task_type, name, ident, nbytes, trace_args = label
        body = _ENQUEUED.pack(position, monotonic_ns(), ident, nbytes, task_id, task_type, site, name, trace_args, qos)
        _ENQUEUED.store(self._bytes, at, body, crc32(body))

    def finished(self, position: int, started_at: int, ordinal: int, code: int) -> None:
        if position < self.backed:
            body = _FINISHED.pack(position, started_at, monotonic_ns(), ordinal, code)
            _FINISHED.store(self._bytes, position % _RING * _ENTRY + _ENQUEUED.size, body, crc32(body))

    def remove(self, count: int) -> None:
        """The stream has ended, after ``count`` tasks."""
        self._spill(0, min(count, _RING, self.backed))
        self._segment.unlink()
        del self._segment, self._bytes  # the program may keep the ended stream for ever

    def _spill(self, at: int, count: int) -> None:
        if self._spill_path:
            # A reader finds what is missing from the gaps in the positions.
            with contextlib.suppress(OSError), open(self._spill_path, "ab", buffering=0) as file:
                file.write(_PIECE.pack(self._job, *self._label, count) + self._bytes[at : at + count * _ENTRY])


class TaskLogCopy:
    """A copy of a ring, or of a piece of one."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    @classmethod
    def read(cls, uid: Uid) -> TaskLogCopy:
        return cls(files.read(f"{EVIDENCE}{uid}"))

    def entry(self, position: int) -> TaskRecord | None:
        entry = self._entry_at(position % _RING * _ENTRY)
        return entry if entry and entry.position == position else None

    def entries(self) -> list[TaskRecord]:
        """Oldest first."""
        used = range(0, len(self._data.rstrip(b"\0")), _ENTRY)
        return sorted(filter(None, map(self._entry_at, used)))

    def first_of_each(self, start: int, end: int) -> dict[tuple[int, int], int]:
        """Where each pair of ident and type first occurs among some positions. Quick, and so not validated."""
        if len(self._data) < _RING * _ENTRY:
            return {}
        unpack = _IDENT_AND_TYPE.unpack_from
        return {unpack(self._data, position % _RING * _ENTRY): position for position in reversed(range(start, end))}

    def _entry_at(self, at: int) -> TaskRecord | None:
        queued = _ENQUEUED.read(self._data, at)
        if queued is None:
            return None
        done = _FINISHED.read(self._data, at + _ENQUEUED.size)
        return TaskRecord(*queued, *(done[1:] if done and done[0] == queued[0] else ()))


def read_spill(file: IO[bytes], job: int) -> Iterator[tuple[StreamLabel, list[TaskRecord]]]:
    file.seek(0)
    while len(header := file.read(_PIECE.size)) == _PIECE.size:
        writer, *label, count = _PIECE.unpack(header)
        length = min(count, _RING) * _ENTRY
        if writer != job:
            file.seek(length, io.SEEK_CUR)
        elif entries := TaskLogCopy(file.read(length)).entries():
            yield StreamLabel(*label), entries
