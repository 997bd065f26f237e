"""Enqueueing and running one member's collectives."""

from __future__ import annotations

import functools
import math
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from emu.collective import direct
from emu.collective.calls import NO_ROOT, NOWHERE, OPERATIONS, RECORD, CollectiveCall, Location, Vectors, compare
from emu.collective.order import Order
from emu.collective.rules import DTYPES, NO_OP, UFUNCS
from emu.collective.staged import StagedAlgorithm
from emu.comm.rendezvous import Meeting, Rendezvous
from emu.comm.state import CommState
from emu.errors import EmuError
from emu.evidence import roster
from emu.evidence.roster import CALL_BYTES
from emu.evidence.sync_trace import READ, RECENT, WRITE, MemoryRange, SyncTrace
from emu.evidence.wait_table import ENQUEUED
from emu.job.task_types import TaskType
from emu.memory.buffer import Buffer
from emu.memory.dtypes import as_dtype
from emu.memory.reduce import Array
from emu.report.findings import Finding, Site
from emu.stream.executor import StreamExecutor
from emu.stream.tasks import Task

if TYPE_CHECKING:
    from emu.collective.aiv import AivAlgorithm

_KINDS = {operation: kind for kind, operation in enumerate(OPERATIONS)}
_PLANS_KEPT = 64


def location_of(buffer: Buffer | None) -> Location:
    return NOWHERE if buffer is None else (*buffer.region.arena.uid, buffer.offset, buffer.array.nbytes)


def memory_at(comm_state: CommState, location: Sequence[int], dtype: np.dtype[Any]) -> Array:
    job, rank, serial, offset, nbytes = location
    return comm_state.arena(job, rank, serial).data[offset : offset + nbytes].view(dtype)


class CachedCall(NamedTuple):
    """All of a call that stays the same when a loop makes it again. It keeps no buffer alive."""

    executor: StreamExecutor
    operation: str
    record: bytes
    vectors: Vectors | None
    moves: bool  # or else later tasks do, and this one only compares the calls
    logged: tuple[int, int, int, int]  # site, name, note and bytes


def check_both(send: Buffer | None, recv: Buffer | None) -> None:
    if send is not None and not send.region.is_ours:
        send.region.check()
    if recv is not None and not recv.region.is_ours:
        recv.region.check()


class Collectives:
    def __init__(self, comm_state: CommState) -> None:
        self.comm_state = comm_state
        self.staged = StagedAlgorithm(comm_state)
        self.order = Order()
        self.lock = threading.RLock()  # numbering and enqueueing are one step
        self.slot = comm_state.roster.calls[comm_state.index * CALL_BYTES :][:CALL_BYTES]
        self.agreed: tuple[int, str, int] | None = None  # the last call's number, operation and site
        self._aiv: AivAlgorithm | None = None
        self.issued = 0
        self._config = comm_state.config.fingerprint
        self.ident = roster.ident_of(comm_state.roster.uid)
        self.rendezvous = Rendezvous(comm_state)
        self._known: dict[bytes, _Agreed] = {}

    def build_links(self) -> None:
        self.staged.build_links()
        if self.comm_state.config.expansion:
            from emu.collective.aiv import AivAlgorithm

            self._aiv = AivAlgorithm(self.comm_state)

    def enqueue(
        self, executor: StreamExecutor, site: int, operation: str, types: tuple[int, int], count: int,
        send: Buffer | None, recv: Buffer | None, root: int = NO_ROOT, vectors: Vectors | None = None,
    ) -> CachedCall | None:  # fmt: skip
        """Returns how to make the same call again, if it is a single task."""
        fields = (*types, root, self._config, count, site, executor.id)
        record = RECORD.pack(_KINDS[operation], *fields, *location_of(send), *location_of(recv))
        steps, launch, trace_args = None, None, 0
        with self.lock:
            if self._aiv:
                launch, trace_args = self._aiv.prepare(CollectiveCall(operation, *fields, vectors=vectors), send, recv)
            if launch:
                steps = [(executor, launch)]
            elif self.staged.takes(operation):
                call = CollectiveCall(operation, *fields, vectors=vectors)
                steps = self.staged.prepare(call, as_dtype(DTYPES[types[0]]), send, recv, executor)
            some, name = recv if send is None else send, self.comm_state.rank_context.strings.intern(operation)
            nbytes = 0 if some is None else some.nbytes
            cached = CachedCall(executor, operation, record, vectors, steps is None, (site, name, trace_args, nbytes))
            if steps is None:
                self.repeat(cached, send, recv)
                return cached
            issued = self.issued
            try:
                self.repeat(cached, send, recv)
                if launch and self._aiv and self._aiv.buffers:
                    self._aiv.buffers.advance()
                for lane, task in steps:
                    lane.push(task, site)
            except BaseException:
                if self.issued != issued:
                    self.comm_state.abandon()
                raise
            self.order.mark(executor)
        return None

    def repeat(self, cached: CachedCall, send: Buffer | None, recv: Buffer | None) -> None:
        executor, order = cached.executor, self.order
        with self.lock:
            task = _Collective(self, cached, self.issued + 1, send, recv)
            if order.executor is not executor:
                order.follow(executor, task.site)
            try:
                executor.push(task, task.site)
            finally:  # Ctrl-C can end the push before the task is queued, or after
                if executor.counts[ENQUEUED] > task.position:
                    self.issued = task.number
                    order.mark(executor)

    def agree(self) -> _Agreed:
        """The calls that all members have published, if they agree. A loop finds them here again."""
        data = bytes(self.comm_state.roster.calls)
        known = self._known.get(data)
        if known is None:
            known = _Agreed(self.comm_state, self._calls(data))
            if finding := self._compare(known.calls):
                raise self.comm_state.refuse(finding, is_collective=True)
            if not known.calls[0].vectors:
                if len(self._known) == _PLANS_KEPT:
                    self._known.clear()
                self._known[data] = known
        return known

    def explain_mismatch(self) -> Finding | None:
        return self._compare(self._calls(bytes(self.comm_state.roster.calls)))

    def _calls(self, data: bytes) -> list[CollectiveCall]:
        shared = self.comm_state.roster
        return [
            CollectiveCall.unpack(data, index, lambda peer: shared.counts(peer).tolist())
            for index in range(shared.size)
        ]

    def _compare(self, calls: list[CollectiveCall]) -> Finding | None:
        comm_state = self.comm_state

        def site_of(index: int) -> Site:
            return comm_state.site_of(index, calls[index].site, calls[index].stream, f"calls {calls[index]}")

        def agreed() -> str:
            number, operation, site = self.agreed or (0, "", 0)
            return f"call {number}, {operation} at {comm_state.rank_context.strings.line(site)}" if number else ""

        return compare(comm_state.name, comm_state.header[roster.PHASE] // 2 + 1, calls, site_of, agreed)


class _Agreed:
    def __init__(self, comm_state: CommState, calls: list[CollectiveCall]) -> None:
        self.comm_state, self.calls = comm_state, calls
        self.workers = direct.workers_for(calls)

    @functools.cached_property
    def plan(self) -> direct.MovePlan:
        """This member's share."""
        comm_state, calls = self.comm_state, self.calls
        dtype, op = as_dtype(DTYPES[calls[0].dtype]), calls[0].op
        send = functools.cache(lambda index: memory_at(comm_state, calls[index].send, dtype))
        recv = functools.cache(lambda index: memory_at(comm_state, calls[index].recv, dtype))
        moves = direct.moves(calls, *((comm_state.index, self.workers) if self.workers else (0, 1)))
        return direct.MovePlan(moves, send, recv, None if op == NO_OP else UFUNCS[op])


class _Collective(Task):
    """The meeting of the members; with the default algorithm, the whole operation."""

    type = TaskType.COLLECTIVE
    moves_data = can_hurry = True
    position: float = math.inf  # in its stream
    _agreed: _Agreed | None = None
    _error: EmuError | None = None

    def __init__(
        self, owner: Collectives, cached: CachedCall, number: int, send: Buffer | None, recv: Buffer | None
    ) -> None:
        self._owner, self._cached, self.number, self._send, self._recv = owner, cached, number, send, recv
        self.site, self.name, self.trace_args, self.nbytes = cached.logged
        self.ident = owner.ident + number

    def accept(self, executor: StreamExecutor) -> None:
        if self.number != self._owner.issued + 1:
            raise EmuError("a signal handler made a call on this communicator in the middle of another")
        self.position = executor.counts[ENQUEUED]

    def run(self, executor: StreamExecutor) -> None:
        if self._error:
            raise self._error
        self._perform(self._owner.rendezvous.pass_through)

    def hurry(self) -> bool:
        try:
            return not self._error and self._perform(self._owner.rendezvous.hurry)
        except EmuError as error:
            self._error = error  # for the worker to report, as it does any task's
            return False

    def _perform(self, step: Callable[[Meeting], bool]) -> bool:
        owner, send, recv = self._owner, self._send, self._recv
        try:
            check_both(send, recv)
            if not step(self):
                return False
            check_both(send, recv)
        except Exception as error:
            owner.comm_state.break_down(error if isinstance(error, EmuError) else EmuError(repr(error)))
            raise
        except BaseException:  # Ctrl-C does no harm unless data was on its way
            if owner.rendezvous.is_committed:
                owner.comm_state.abandon()
            raise
        owner.agreed = (self.number, self._cached.operation, self.site)
        return True

    def discard(self) -> None:
        self._owner.comm_state.abandon()

    def before(self, sync_trace: SyncTrace) -> None:
        self._note_accesses(sync_trace)
        for key in self._flow()[0]:
            sync_trace.release(key, RECENT)

    def after(self, sync_trace: SyncTrace) -> None:
        for key in self._flow()[1]:
            sync_trace.acquire(key, RECENT)
        self._note_accesses(sync_trace)

    def _note_accesses(self, sync_trace: SyncTrace) -> None:
        """At both ends of the call, since the buffers are in use all through it."""
        vectors, ranges = self._cached.vectors, [MemoryRange(self._owner.comm_state.ident, 0, 0, 1, WRITE)]
        for buffer, mode, side, is_blocked in (
            (self._send, READ, 0, self._cached.operation != "all_gather_v"),
            (self._recv, WRITE, 2, self._cached.operation != "reduce_scatter_v"),
        ):
            if buffer is not None:
                spans = (
                    zip(vectors[side], vectors[side + 1], strict=True) if vectors and is_blocked else [(buffer.size, 0)]
                )
                ranges += [buffer[start : start + count].trace_range(mode) for count, start in spans]
        sync_trace.access(self.site, self._cached.operation, ranges)

    def _flow(self) -> tuple[list[object], list[object]]:
        """The keys to release and to acquire: a rank comes after those whose data it gets, and no others."""
        call, me, vectors = self.ident, self._owner.comm_state.index, self._cached.vectors
        root = RECORD.unpack(self._cached.record)[3]
        if vectors and self._cached.operation != "reduce_scatter_v":
            return [(call, me)], [(call, each) for each, count in enumerate(vectors.recv_counts) if count]
        if self._cached.operation in ("broadcast", "scatter"):
            return [call] * (me == root), [call]
        return [call], [call] * (
            me == root if self._cached.operation == "reduce" else not vectors or bool(vectors.send_counts[me])
        )

    def publish(self) -> None:
        self._owner.slot[:] = self._cached.record
        if self._cached.vectors:
            comm_state = self._owner.comm_state
            comm_state.roster.counts(comm_state.index, to_write=True)[:] = array(
                "Q", [each for part in self._cached.vectors for each in part]
            )

    def decide(self) -> int:
        self._agreed = self._owner.agree()
        return self._agreed.workers if self._cached.moves else 0

    def share(self) -> Callable[[], object]:
        return (self._agreed or self._owner.agree()).plan.run if self._cached.moves else lambda: None
