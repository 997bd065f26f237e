"""Happens-before over the journals, with a vector clock for each stream and host thread. Events in, hazards out."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from emu.evidence import sync_trace
from emu.evidence.conditions import TESTS
from emu.evidence.sync_trace import INNER, ONCE, OPTIONAL, READ, RECENT, MemoryRange, TraceRecord
from emu.sanitizer.history import Access, Clock, History, is_before

_RECENT_KEYS = 50_000
_FREED_KEPT = 10_000
_RECORDS_KEPT = 4096
_FLAG_WRITES_KEPT = 16
_HAZARDS_KEPT = 10_000


class Made(NamedTuple):
    rank: int
    site: int
    kind: str
    number: int
    name: str
    device: int
    offset: int = 0
    length: int = 0


class Hazard(NamedTuple):
    kind: str
    subject: Made | str  # an allocation, or a notify's label
    first: Access | None
    second: Access


@dataclass
class _Notify:
    label: str
    pending: collections.deque[tuple[Clock, Access]] = field(default_factory=collections.deque)
    last_record: Access | None = None
    last_wait: Access | None = None


class _OrderUnknown(Exception):
    pass


class Checker:
    """With ``inner``, it checks the collectives' schedules; without, the program, to which those promise nothing."""

    def __init__(self, *, inner: bool = False) -> None:
        self.actors: list[tuple[int, int]] = []  # rank, and the journal's number
        self.hazards: dict[object, Hazard] = {}  # one for each kind and pair of lines and actors
        self.live: dict[tuple[int, str, int], Made] = {}
        self.streams: dict[tuple[int, int], int] = {}  # the device of each
        self.pipes: dict[tuple[int, int], str] = {}  # the label of each actor that is part of a core or a channel
        self.ended: set[int] = set()
        self.gave_up = ""
        self._inner = inner
        self._numbers: dict[tuple[int, int], int] = {}
        self._clocks: list[Clock] = []
        self._keys: dict[object, Clock] = {}
        self._recent: dict[object, Clock] = {}
        self._last_recent: dict[int, object] = {}  # by actor
        self._memory: dict[int, tuple[Made, History]] = {}
        self._imports: dict[int, dict[int, Access]] = {}  # each actor's last access through each
        self._freed: collections.OrderedDict[int, tuple[Made, Access]] = collections.OrderedDict()
        # By allocation and offset: each write's old value, and all that came before it or an earlier one.
        self._flags: dict[int, dict[int, list[tuple[int, Clock]]]] = {}
        self._notifies: dict[int, _Notify] = {}
        self._handlers: list[Any] = [
            self._access, self._release, self._acquire, self._join, self._record,
            self._wait, self._made, self._ended, self._free, self._end, self._signalled, self._observe,
        ]  # fmt: skip

    def run(self, events: Iterable[tuple[int, int, TraceRecord]]) -> Checker:
        numbers, handlers, inner = self._numbers, self._handlers, self._inner
        try:
            for _, rank, (_, kind, actor, *facts) in events:
                if kind >= INNER:
                    if not inner:
                        continue
                    kind -= INNER
                    if kind == sync_trace.ACCESS:  # the program's own buffers are the other checker's
                        facts[2] = [
                            each
                            for each in facts[2]
                            if each[0] in self._memory and self._memory[each[0]][0].kind == "stage"
                        ]
                elif inner and kind in (sync_trace.ACCESS, sync_trace.FREE):
                    continue
                number = numbers.get((rank, actor))
                handlers[kind](self._number(rank, actor) if number is None else number, *facts)
        except _OrderUnknown as reason:  # to go on would be to invent races
            self.gave_up = str(reason)
        return self

    def unconsumed(self) -> list[Hazard]:
        return [
            Hazard("unconsumed", each.label, None, each.pending[-1][1])
            for each in self._notifies.values()
            if each.pending
        ]

    def _number(self, rank: int, actor: int) -> int:
        number = self._numbers.setdefault((rank, actor), len(self.actors))
        if number == len(self.actors):
            self.actors.append((rank, actor))
            self._clocks.append([0] * number + [1])
        return number

    def _stamp(self, actor: int, site: int, what: str) -> Access:
        return Access(actor, self._clocks[actor][actor], READ, 0, 0, site, what)

    def _found(self, kind: str, subject: Made | str, first: Access | None, second: Access) -> None:
        if len(self.hazards) < _HAZARDS_KEPT:
            key = (kind, *sorted((each.actor, each.site, each.mode) for each in (first, second) if each))
            self.hazards.setdefault(key, Hazard(kind, subject, first, second))

    # Order.

    def _tick(self, actor: int) -> Clock:
        """What the actor has done so far; whatever it does next is not part of that."""
        clock = self._clocks[actor]
        past = clock.copy()
        clock[actor] += 1
        return past

    def _learn(self, actor: int, past: Clock) -> None:
        self._clocks[actor] = _latest(self._clocks[actor], past)

    def _release(self, actor: int, key: object, lifetime: int) -> None:
        keys = self._recent if lifetime == RECENT else self._keys
        past = self._tick(actor)
        keys[key] = _latest(keys[key], past) if key in keys else past
        if lifetime == RECENT:
            self._last_recent[actor] = key
            if len(keys) > 1.1 * _RECENT_KEYS + len(self._last_recent):
                self._forget_old_keys()

    def _forget_old_keys(self) -> None:
        """But not an actor's last: that may be a meeting, at which it still waits for the others' releases."""
        for key in set(list(self._recent)[:-_RECENT_KEYS]) - set(self._last_recent.values()):
            del self._recent[key]

    def _acquire(self, actor: int, key: object, lifetime: int) -> None:
        past = (
            self._keys.pop(key, None)
            if lifetime == ONCE
            else (self._recent if lifetime == RECENT else self._keys).get(key)
        )
        if past is not None:
            self._learn(actor, past)
        elif lifetime != OPTIONAL:
            raise _OrderUnknown(
                "a rank waited for something not on record: of another job, of a killed rank, or long past"
            )

    def _signalled(self, actor: int, allocation: int, offset: int, old: int) -> None:
        writes = self._flags.setdefault(allocation, {}).setdefault(offset, [(0, [])])
        writes.append((old, _latest(writes[-1][1], self._tick(actor))))
        if len(writes) > _FLAG_WRITES_KEPT:
            del writes[0]

    def _observe(self, actor: int, allocation: int, offset: int, until: int | None, wanted: int) -> None:
        """A wait could have ended as soon as its condition became true, so later writes order nothing."""
        if writes := self._flags.get(allocation, {}).get(offset):
            causes = (past for old, past in writes[:0:-1] if until is None or not TESTS[until][1](old, wanted))
            self._learn(actor, next(causes, writes[0][1]))
        memory = self._memory.get(allocation)
        write = memory and memory[1].last_write(offset)
        if write and not is_before(write, self._clocks[actor]):  # a copy or a kernel may have set the flag
            self._learn(actor, self._tick(write.actor))

    def _join(self, actor: int, other: int) -> None:
        self._learn(actor, self._tick(self._number(self.actors[actor][0], other)))

    def _record(self, actor: int, site: int, ident: int, label: str) -> None:
        notify = self._notifies.get(ident) or self._notifies.setdefault(ident, _Notify(label))
        record = self._stamp(actor, site, "records")
        if notify.pending or (notify.last_wait and not is_before(notify.last_wait, self._clocks[actor])):
            self._found("lost-signal", label, notify.last_record, record)
        notify.last_record = record
        past = self._tick(actor)
        if len(notify.pending) == _RECORDS_KEPT:
            past = _latest(notify.pending.pop()[0], past)
        notify.pending.append((past, record))

    def _wait(self, actor: int, ident: int) -> None:
        notify = self._notifies.get(ident)
        if notify is None or not notify.pending:
            raise _OrderUnknown(
                "a wait was released by a record that is not on record: of another job, or of a rank that was killed"
            )
        self._learn(actor, notify.pending.popleft()[0])
        notify.last_wait = self._stamp(actor, 0, "")

    # Memory.

    def _access(self, actor: int, site: int, what: str, ranges: Iterable[MemoryRange]) -> None:
        clock = self._clocks[actor]
        for allocation, handle, start, end, mode in ranges:
            access = Access(actor, clock[actor], mode, start, end, site, what)
            if freed := self._freed.get(handle) or self._freed.get(allocation):
                self._found("use-after-free", freed[0], freed[1], access)
            elif start < end and (memory := self._memory.get(allocation)):
                rivals, is_undefined = memory[1].add(access, clock)
                for rival in rivals:
                    self._found("race", memory[0], rival, access)
                if is_undefined and memory[0].kind != "communicator":
                    self._found("uninitialized-read", memory[0], None, access)
                if handle:
                    self._imports.setdefault(handle, {})[actor] = access

    def _free(self, actor: int, site: int, allocation: int, handle: int) -> None:
        memory = self._memory.get(allocation)
        uses = self._imports.pop(handle, {}).values() if handle else memory[1] if memory else ()
        if memory:
            free = self._stamp(actor, site, "closes its import of" if handle else "frees")
            for use in uses:
                if not is_before(use, self._clocks[actor]):
                    self._found("use-after-free", memory[0], free, use)
            self._freed[handle or allocation] = (memory[0], free)
            if len(self._freed) > _FREED_KEPT:
                self._freed.popitem(last=False)

    def _made(self, actor: int, *facts: Any) -> None:
        made = Made(self.actors[actor][0], *facts)
        if made.kind == "pipe":
            self.pipes[made.rank, made.number], self.streams[made.rank, made.number] = made.name, made.device
            return
        self.live[made.rank, made.kind, made.number] = made
        if made.kind == "stream":
            self.streams[made.rank, made.number] = made.device
        elif made.length:
            self._memory[made.number] = (made, History(made.offset, made.offset + made.length))

    def _ended(self, actor: int, kind: str, number: int) -> None:
        self.live.pop((self.actors[actor][0], kind, number), None)
        if kind == "notify" and (notify := self._notifies.pop(number, None)) and notify.pending:
            self._found("unconsumed", notify.label, None, notify.pending[-1][1])
        elif kind != "stream":
            self.live.pop((self.actors[actor][0], "exported buffer", number), None)
            self._memory.pop(number, None)
            self._flags.pop(number, None)

    def _end(self, actor: int) -> None:
        self.ended.add(self.actors[actor][0])


def _latest(a: Clock, b: Clock) -> Clock:
    return [x if x > y else y for x, y in itertools.zip_longest(a, b, fillvalue=0)]
