"""What a rank does to memory, and what orders it, written down for ``--check``.

An event is ``(time, kind, actor, ...)``. An actor is a stream's id, or a negative number for a host thread. A release
is stamped before its effect and an acquire after it, so sorting the ranks' events by time never puts a cause last.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import marshal
import os
import struct
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic_ns
from typing import IO, Any, NamedTuple

TraceRecord = tuple[Any, ...]

(
    ACCESS,  # site, what, and for each range: allocation, import or 0, start, end, mode
    RELEASE,  # key, lifetime
    ACQUIRE,  # key, lifetime
    JOIN,  # the actor, of the same rank, whose work so far is now done
    RECORD,  # site, notify, its label
    WAIT,  # notify
    MADE,  # site, its kind, number, name and device; and for what can be accessed, an offset and a length
    ENDED,  # kind and number
    FREE,  # site, allocation, import or 0
    END,  # the rank has left, and this is its last event
    SIGNALLED,  # allocation and offset of a flag that is written, and its old value
    OBSERVE,  # allocation and offset of a flag; the condition that was found to hold, or None, and its operand
) = range(12)
INNER = 16  # added to the kind of an event that happens within a collective's schedule

READ, WRITE, REDUCE, SIGNAL = range(4)  # a signal is a write to a flag
ONCE, RECENT, KEPT, OPTIONAL = range(4)  # a key is acquired once; or soon; or at any time; or then, if released at all

_ALL_HOSTS = -1
_CHUNK = struct.Struct("<III")  # rank, whether it has inner events, length
_EVENTS_PER_CHUNK = 2048


class MemoryRange(NamedTuple):
    """Bytes that one access covers."""

    allocation: int
    handle: int  # of the import through which they are reached, or 0 in the owner's process
    start: int
    end: int
    mode: int


class _Thread(threading.local):
    actor: int | None = None
    version = 0  # changes whenever the actor has done something that a task must come after
    inner = False
    unjoined: Sequence[int] = ()  # actors to join before its next record


class SyncTrace:
    def __init__(self, path: str, rank: int) -> None:
        self._path, self._rank = path, rank
        self._events: list[TraceRecord] = []
        self._lock = threading.RLock()
        self._has_inner = False
        self._hosts = itertools.count(_ALL_HOSTS - 1, -1)
        self._tokens = itertools.count()
        self.hosts: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()
        self.thread = _Thread()

    @property
    def actor(self) -> int:
        thread = self.thread
        if thread.actor is None:
            thread.actor = self.hosts[threading.current_thread()] = next(self._hosts)
        return thread.actor

    def access(self, site: int, what: str, ranges: Iterable[MemoryRange]) -> None:
        self._add(ACCESS, site, what, [tuple(each) for each in ranges])

    def release(self, key: object, lifetime: int) -> None:
        self._add(RELEASE, key, lifetime)

    def acquire(self, key: object, lifetime: int) -> None:
        self._add(ACQUIRE, key, lifetime)

    def join(self, actor: int) -> None:
        """This thread now comes after all that another actor of the rank has done so far."""
        self._add(JOIN, actor)

    def notify_record(self, site: int, notify: int, label: str) -> None:
        self._add(RECORD, site, notify, label)

    def notify_wait(self, notify: int) -> None:
        self._add(WAIT, notify)

    def created(
        self, site: int, kind: str, ident: int, name: str, device: int, offset: int = 0, length: int = 0
    ) -> None:
        self._add(MADE, site, kind, ident, name, device, offset, length)

    def ended(self, kind: str, ident: int) -> None:
        self._add(ENDED, kind, ident)

    def free(self, site: int, allocation: int, handle: int) -> None:
        self._add(FREE, site, allocation, handle)

    def flag_write(self, allocation: int, offset: int, old: int) -> None:
        self._add(SIGNALLED, allocation, offset, old)

    def flag_read(self, allocation: int, offset: int, until: int | None, wanted: int) -> None:
        self._add(OBSERVE, allocation, offset, until, wanted)

    @contextlib.contextmanager
    def finalizing(self, streams: Iterable[int]) -> Iterator[None]:
        """For a block in which the program's finalizers may run.

        An object dies only after every thread has let go of it. So a finalizer comes after the other host threads,
        and after the ``streams`` whose finished tasks held the object. That order is recorded only if a finalizer
        does something that is traced, since it could otherwise hide this thread's own races.
        """
        thread = self.thread
        outer, thread.unjoined = thread.unjoined, [*streams, *self.hosts.values()]
        try:
            yield
        finally:
            thread.unjoined = outer

    def _add(self, kind: int, *facts: object) -> None:
        thread, actor = self.thread, self.actor
        if thread.unjoined and kind != ENDED:
            others, thread.unjoined = thread.unjoined, []
            for other in others:
                self.join(other)
        thread.version += 1
        if thread.inner:
            kind, self._has_inner = kind + INNER, True
        with self._lock:
            self._events.append((monotonic_ns(), kind, actor, *facts))
            if len(self._events) >= _EVENTS_PER_CHUNK:
                self.flush()

    @contextlib.contextmanager
    def inner(self) -> Iterator[None]:
        self.thread.inner = True
        try:
            yield
        finally:
            self.thread.inner = False

    def act_for_all_hosts(self) -> None:
        """For a thread of compiled code. What orders those is invisible, so they count as one, in the order of time."""
        thread = self.thread
        before = thread.actor
        if before is None or before < 0:
            thread.actor, thread.version = _ALL_HOSTS, next(self._tokens) << 32
            if before not in (None, _ALL_HOSTS):
                self.hosts[threading.current_thread()] = _ALL_HOSTS
                self._add(JOIN, before)

    def tell_all_hosts(self) -> None:
        """Put the threads of compiled code after what this one has done so far."""
        own, self.thread.actor = self.actor, _ALL_HOSTS
        self._add(JOIN, own)
        self.thread.actor = own

    def hand_over(self) -> tuple[int, int]:
        """Release a new key, for one other actor to acquire."""
        key = (self._rank, next(self._tokens))
        self._add(RELEASE, key, ONCE)
        return key

    def end(self) -> None:
        self._add(END)
        self.flush()
        self._path = os.devnull

    def flush(self) -> None:
        with self._lock:
            events, self._events = self._events, []
            data = marshal.dumps(events)
            try:
                with open(self._path, "ab", buffering=0) as file:
                    if file.write(_CHUNK.pack(self._rank, self._has_inner, len(data)) + data) < len(data):
                        raise OSError("short write")
            except OSError:
                self._path = os.devnull  # with no END, the reader knows that the rest is missing


class SyncTraceReader:
    """All ranks' journals, in the order of time. It holds one chunk per rank at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._fd = file.fileno()
        self.chunks: dict[int, list[tuple[int, int]]] = {}
        self.has_inner = False
        at, size = 0, os.fstat(self._fd).st_size
        while at + _CHUNK.size <= size:
            rank, inner, length = _CHUNK.unpack(os.pread(self._fd, _CHUNK.size, at))
            at += _CHUNK.size + length
            if at <= size:
                self.chunks.setdefault(rank, []).append((at - length, length))
                self.has_inner |= bool(inner)

    def __iter__(self) -> Iterator[tuple[int, int, TraceRecord]]:
        """Time, rank and event."""
        return heapq.merge(*map(self._of_rank, self.chunks))

    def _of_rank(self, rank: int) -> Iterator[tuple[int, int, TraceRecord]]:
        with contextlib.suppress(ValueError, EOFError, TypeError):  # after a short write
            for at, length in self.chunks[rank]:
                for event in marshal.loads(os.pread(self._fd, length, at)):
                    yield event[0], rank, event
