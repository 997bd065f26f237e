"""The task log: a ring per stream, written at enqueue and at completion, readable whatever state the rank is in."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from emu.ipc import files
from emu.ipc.names import EVIDENCE, Uid
from emu.ipc.segment import Segment
from emu.job.records import Sealed

QUEUE_DEPTH = 2048
_CHUNK = 128  # entries are backed with memory this many at a time
_RING = QUEUE_DEPTH + 2 * _CHUNK  # every queued task, and at least a chunk of finished ones

_ENQUEUED = Sealed("QQQQIIII")
_FINISHED = Sealed("QQQQI")
_ENTRY = _ENQUEUED.size + _FINISHED.size


class TaskType(IntEnum):
    """The stub's ten types, and ours from 16."""

    MEMCPY = 0
    RECORD = 1
    MULTIDEV_RECORD = 2
    WAIT = 3
    REDUCE = 4
    USLEEP = 5
    NOTIFY_RECORD = 6
    NOTIFY_WAIT = 7
    RDMA_SEND = 8
    CALLBACK_FUNC = 9
    KERNEL = 16


class Entry(NamedTuple):
    position: int  # in its stream, from 0
    enqueued_at: int
    ident: int  # of the notify or event that it signals or waits on, else 0
    nbytes: int
    task_id: int
    type: int
    site: int
    name: int
    started_at: int = 0  # the rest is 0 until the task has finished
    finished_at: int = 0
    ordinal: int = 0  # a record and the waits that it released share ident and ordinal
    code: int = 0


class TaskLog:
    """The writer. Enqueuers take turns under the stream's lock; only the worker writes completions."""

    def __init__(self, uid: Uid) -> None:
        self.uid = uid
        self._segment = Segment.create(f"{EVIDENCE}{uid}", _RING * _ENTRY, reserve=0, lasting=True)
        self._bytes = self._segment.bytes

    def enqueued(self, position: int, *fields: int) -> None:
        """``fields`` are those of ``Entry``, from ``enqueued_at`` to ``name``."""
        if position % _CHUNK == 0 and position < _RING:
            self._segment.reserve(position * _ENTRY, _CHUNK * _ENTRY)
        _ENQUEUED.write(self._bytes, position % _RING * _ENTRY, position, *fields)

    def finished(self, position: int, started_at: int, finished_at: int, ordinal: int, code: int) -> None:
        at = position % _RING * _ENTRY + _ENQUEUED.size
        _FINISHED.write(self._bytes, at, position, started_at, finished_at, ordinal, code)

    def remove(self) -> None:
        self._segment.unlink()


def read_log(uid: Uid) -> list[Entry]:
    """What a stream's ring holds, oldest first."""
    return sorted(_parse(files.read(f"{EVIDENCE}{uid}")))


def _parse(data: bytes) -> list[Entry]:
    entries = []
    for at in range(0, len(data.rstrip(b"\0")), _ENTRY):
        if queued := _ENQUEUED.read(data, at):
            done = _FINISHED.read(data, at + _ENQUEUED.size)
            entries.append(Entry(*queued, *(done[1:] if done and done[0] == queued[0] else ())))
    return entries
