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
from emu.collective.calls import NO_ROOT, NOWHERE, OPERATIONS, RECORD, Call, Location, Vectors, compare
from emu.collective.order import Order
from emu.collective.rules import DTYPES, NO_OP, UFUNCS
from emu.collective.staged import Staged
from emu.comm.rendezvous import Gate, Meeting
from emu.comm.state import Group
from emu.errors import EmuError
from emu.evidence import roster
from emu.evidence.roster import CALL_BYTES
from emu.evidence.sync_trace import ACCESS, ACQUIRE, READ, RECENT, RELEASE, WRITE, Journal
from emu.evidence.wait_table import ENQUEUED
from emu.job.task_types import TaskType
from emu.memory.buffer import Buffer
from emu.memory.dtypes import as_dtype
from emu.memory.reduce import Array
from emu.report.findings import Finding, Site
from emu.stream.executor import Engine
from emu.stream.tasks import Task

if TYPE_CHECKING:
    from emu.collective.aiv import Vectored

_KINDS = {operation: kind for kind, operation in enumerate(OPERATIONS)}
_PLANS_KEPT = 64


def location_of(buffer: Buffer | None) -> Location:
    return NOWHERE if buffer is None else (*buffer._region.arena.uid, buffer._offset, buffer._array.nbytes)


def memory_at(group: Group, location: Sequence[int], dtype: np.dtype[Any]) -> Array:
    job, rank, serial, offset, nbytes = location
    return group.arena(job, rank, serial).data[offset : offset + nbytes].view(dtype)


class Recipe(NamedTuple):
    """All of a call that stays the same when a loop makes it again. It keeps no buffer alive."""

    engine: Engine
    operation: str
    record: bytes
    vectors: Vectors | None
    moves: bool  # or else later tasks do, and this one only compares the calls
    logged: tuple[int, int, int, int]  # site, name, note and bytes


def check_both(send: Buffer | None, recv: Buffer | None) -> None:
    if send is not None and not send._region.is_ours:
        send._region.check()
    if recv is not None and not recv._region.is_ours:
        recv._region.check()


class Collectives:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.staged = Staged(group)
        self.order = Order()
        self.lock = threading.RLock()  # numbering and enqueueing are one step
        self.slot = group.roster.calls[group.index * CALL_BYTES :][:CALL_BYTES]
        self.agreed: tuple[int, str, int] | None = None  # the last call's number, operation and site
        self._vectored: Vectored | None = None
        self.issued = 0
        self._config = group.config.fingerprint
        self.ident = roster.ident_of(group.roster.uid)
        self.gate = Gate(group)
        self._known: dict[bytes, _Agreed] = {}

    def build_links(self) -> None:
        self.staged.build_links()
        if self.group.config.expansion:
            from emu.collective.aiv import Vectored

            self._vectored = Vectored(self.group)

    def enqueue(
        self, engine: Engine, site: int, operation: str, types: tuple[int, int], count: int,
        send: Buffer | None, recv: Buffer | None, root: int = NO_ROOT, vectors: Vectors | None = None,
    ) -> Recipe | None:  # fmt: skip
        """Returns how to make the same call again, if it is a single task."""
        fields = (*types, root, self._config, count, site, engine.id)
        record = RECORD.pack(_KINDS[operation], *fields, *location_of(send), *location_of(recv))
        steps, launch, note = None, None, 0
        with self.lock:
            if self._vectored:
                launch, note = self._vectored.prepare(Call(operation, *fields, vectors=vectors), send, recv)
            if launch:
                steps = [(engine, launch)]
            elif self.staged.takes(operation):
                call = Call(operation, *fields, vectors=vectors)
                steps = self.staged.prepare(call, as_dtype(DTYPES[types[0]]), send, recv, engine)
            some, name = recv if send is None else send, self.group.member.texts.intern(operation)
            nbytes = 0 if some is None else some.nbytes
            recipe = Recipe(engine, operation, record, vectors, steps is None, (site, name, note, nbytes))
            if steps is None:
                self.repeat(recipe, send, recv)
                return recipe
            issued = self.issued
            try:
                self.repeat(recipe, send, recv)
                if launch and self._vectored and self._vectored.buffers:
                    self._vectored.buffers.advance()
                for lane, task in steps:
                    lane.push(task, site)
            except BaseException:
                if self.issued != issued:
                    self.group.abandon()
                raise
            self.order.mark(engine)
        return None

    def repeat(self, recipe: Recipe, send: Buffer | None, recv: Buffer | None) -> None:
        engine, order = recipe.engine, self.order
        with self.lock:
            task = _Collective(self, recipe, self.issued + 1, send, recv)
            if order.engine is not engine:
                order.follow(engine, task.site)
            try:
                engine.push(task, task.site)
            finally:  # Ctrl-C can end the push before the task is queued, or after
                if engine.counts[ENQUEUED] > task.position:
                    self.issued = task.number
                    order.mark(engine)

    def agree(self) -> _Agreed:
        """The calls that all members have published, if they agree. A loop finds them here again."""
        data = bytes(self.group.roster.calls)
        known = self._known.get(data)
        if known is None:
            known = _Agreed(self.group, self._calls(data))
            if finding := self._compare(known.calls):
                raise self.group.refuse(finding, is_collective=True)
            if not known.calls[0].vectors:
                if len(self._known) == _PLANS_KEPT:
                    self._known.clear()
                self._known[data] = known
        return known

    def explain_mismatch(self) -> Finding | None:
        return self._compare(self._calls(bytes(self.group.roster.calls)))

    def _calls(self, data: bytes) -> list[Call]:
        shared = self.group.roster
        return [Call.unpack(data, index, lambda member: shared.counts(member).tolist()) for index in range(shared.size)]

    def _compare(self, calls: list[Call]) -> Finding | None:
        group = self.group

        def site_of(index: int) -> Site:
            return group.site_of(index, calls[index].site, calls[index].stream, f"calls {calls[index]}")

        def agreed() -> str:
            number, operation, site = self.agreed or (0, "", 0)
            return f"call {number}, {operation} at {group.member.texts.line(site)}" if number else ""

        return compare(group.name, group.header[roster.PHASE] // 2 + 1, calls, site_of, agreed)


class _Agreed:
    def __init__(self, group: Group, calls: list[Call]) -> None:
        self._group, self.calls = group, calls
        self.workers = direct.workers_for(calls)

    @functools.cached_property
    def plan(self) -> direct.Plan:
        """This member's share."""
        group, calls = self._group, self.calls
        dtype, op = as_dtype(DTYPES[calls[0].dtype]), calls[0].op
        send = functools.cache(lambda index: memory_at(group, calls[index].send, dtype))
        recv = functools.cache(lambda index: memory_at(group, calls[index].recv, dtype))
        moves = direct.moves(calls, *((group.index, self.workers) if self.workers else (0, 1)))
        return direct.Plan(moves, send, recv, None if op == NO_OP else UFUNCS[op])


class _Collective(Task):
    """The meeting of the members; with the default algorithm, the whole operation."""

    type = TaskType.COLLECTIVE
    moves_data = can_hurry = True
    position: float = math.inf  # in its stream
    _agreed: _Agreed | None = None
    _error: EmuError | None = None

    def __init__(
        self, owner: Collectives, recipe: Recipe, number: int, send: Buffer | None, recv: Buffer | None
    ) -> None:
        self._owner, self._recipe, self.number, self._send, self._recv = owner, recipe, number, send, recv
        self.site, self.name, self.note, self.nbytes = recipe.logged
        self.ident = owner.ident + number

    def accept(self, engine: Engine) -> None:
        if self.number != self._owner.issued + 1:
            raise EmuError("a signal handler made a call on this communicator in the middle of another")
        self.position = engine.counts[ENQUEUED]

    def run(self, engine: Engine) -> None:
        if self._error:
            raise self._error
        self._perform(self._owner.gate.pass_through)

    def hurry(self) -> bool:
        try:
            return not self._error and self._perform(self._owner.gate.hurry)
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
            owner.group.break_down(error if isinstance(error, EmuError) else EmuError(repr(error)))
            raise
        except BaseException:  # Ctrl-C does no harm unless data was on its way
            if owner.gate.is_committed:
                owner.group.abandon()
            raise
        owner.agreed = (self.number, self._recipe.operation, self.site)
        return True

    def discard(self) -> None:
        self._owner.group.abandon()

    def before(self, journal: Journal) -> None:
        self._note_accesses(journal)
        for key in self._flow()[0]:
            journal.add(RELEASE, key, RECENT)

    def after(self, journal: Journal) -> None:
        for key in self._flow()[1]:
            journal.add(ACQUIRE, key, RECENT)
        self._note_accesses(journal)

    def _note_accesses(self, journal: Journal) -> None:
        """At both ends of the call, since the buffers are in use all through it."""
        vectors, ranges = self._recipe.vectors, [(self._owner.group.ident, 0, 0, 1, WRITE)]
        for buffer, mode, side, is_blocked in (
            (self._send, READ, 0, self._recipe.operation != "all_gather_v"),
            (self._recv, WRITE, 2, self._recipe.operation != "reduce_scatter_v"),
        ):
            if buffer is not None:
                spans = (
                    zip(vectors[side], vectors[side + 1], strict=True) if vectors and is_blocked else [(buffer.size, 0)]
                )
                ranges += [buffer[start : start + count]._range(mode) for count, start in spans]
        journal.add(ACCESS, self.site, self._recipe.operation, ranges)

    def _flow(self) -> tuple[list[object], list[object]]:
        """The keys to release and to acquire: a rank comes after those whose data it gets, and no others."""
        call, me, vectors = self.ident, self._owner.group.index, self._recipe.vectors
        root = RECORD.unpack(self._recipe.record)[3]
        if vectors and self._recipe.operation != "reduce_scatter_v":
            return [(call, me)], [(call, each) for each, count in enumerate(vectors.recv_counts) if count]
        if self._recipe.operation in ("broadcast", "scatter"):
            return [call] * (me == root), [call]
        return [call], [call] * (
            me == root if self._recipe.operation == "reduce" else not vectors or bool(vectors.send_counts[me])
        )

    def publish(self) -> None:
        self._owner.slot[:] = self._recipe.record
        if self._recipe.vectors:
            group = self._owner.group
            group.roster.counts(group.index, to_write=True)[:] = array(
                "Q", [each for part in self._recipe.vectors for each in part]
            )

    def decide(self) -> int:
        self._agreed = self._owner.agree()
        return self._agreed.workers if self._recipe.moves else 0

    def share(self) -> Callable[[], object]:
        return (self._agreed or self._owner.agree()).plan.run if self._recipe.moves else lambda: None
