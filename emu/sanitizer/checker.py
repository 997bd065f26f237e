"""Happens-before over the sync trace, with a vector clock for each stream and host thread. Records in, hazards out."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from emu.evidence.conditions import TESTS
from emu.evidence.sync_trace import (
    ONCE,
    OPTIONAL,
    READ,
    RECENT,
    Acquire,
    Created,
    Ended,
    FlagRead,
    FlagWrite,
    Free,
    Join,
    JoinHosts,
    MemoryAccess,
    NotifyConsumed,
    NotifyRecorded,
    RankLeft,
    Record,
    Release,
    TraceEntry,
)
from emu.sanitizer.clocks import NOTHING_SEEN, Access, Clock
from emu.sanitizer.history import History

# These bound the checker's memory, however long the job ran.
_RECENT_KEYS_KEPT = 50_000
_FREES_KEPT = 10_000
_FLAG_WRITES_KEPT = 16  # for each flag
_HAZARDS_KEPT = 10_000


class ActorId(NamedTuple):
    rank: int
    number: int  # as in the sync trace: a stream's id, or negative for a host thread

    @property
    def is_host(self) -> bool:
        return self.number < 0


class TracedObject(NamedTuple):
    """A buffer, notify, stream or the like: the rank that made it, and the fields of its ``Created`` record."""

    rank: int
    site: int
    kind: str
    ident: int
    name: str
    device: int
    offset: int
    length: int


class Hazard(NamedTuple):
    kind: str
    subject: TracedObject | str  # an allocation, or a notify's label
    first: Access | None  # None if one access is wrong by itself
    second: Access

    @property
    def accesses(self) -> list[Access]:
        return [self.first, self.second] if self.first else [self.second]


@dataclass(slots=True)
class _Actor:
    id: ActorId
    index: int  # in clocks, and in ``Checker.actors``
    epoch: int = 1
    clock: Clock = NOTHING_SEEN  # what it has seen of the other actors

    def publish(self) -> Clock:
        """All that the actor has done or seen so far. Whatever it does next is in a new epoch."""
        past = self.clock.with_entry(self.index, self.epoch)
        self.epoch += 1
        return past

    def learn(self, past: Clock) -> None:
        self.clock = self.clock.merged(past)

    def comes_after(self, access: Access) -> bool:
        return access.actor == self.index or self.clock.has_seen(access)

    def step(self, site: int, what: str) -> Access:
        """An access to no bytes, which marks where the actor is now."""
        return Access(self.epoch, self.index, READ, 0, 0, site, what)


@dataclass
class _Hosts:
    """What a rank's host threads have done, so that joining them all costs only as much as is new."""

    past: Clock = NOTHING_SEEN
    moved_on: dict[int, _Actor] = field(default_factory=dict)  # by index: the hosts that have done more than ``past``


class _Memory(NamedTuple):
    resource: TracedObject
    history: History


class _Freed(NamedTuple):
    resource: TracedObject
    free: Access


class _FlagVersion(NamedTuple):
    old: int  # the value that the write replaced
    past: Clock  # all that came before this write or an earlier one


@dataclass
class _Notify:
    """A wait is taken to come after all the records so far.

    While records and waits alternate, that is exact. Two records in a row are a lost signal, and the trace does not say
    whether they merged. Giving the wait both can then hide a race, but cannot invent one.
    """

    label: str
    past: Clock = NOTHING_SEEN  # of all its records
    surplus: int = 0  # how many more records than waits it has had
    unconsumed: Access | None = None  # the last record, if no wait has ended since
    last_record: Access | None = None
    last_wait: Access | None = None


class _OrderUnknown(Exception):
    """An actor waited for something that is not in the trace. To go on would be to invent races."""


class Checker:
    """Replays a sync trace once, on one thread, and keeps the hazards and what is needed to explain them.

    With ``inner``, it checks the collectives' schedules. Without, it checks the program, and skips the schedules'
    records: hardware does not promise the program the order that they happen to give.
    """

    def __init__(self, *, inner: bool = False) -> None:
        self.actors: list[ActorId] = []  # by ``Access.actor``
        self.hazards: dict[object, Hazard] = {}  # one for each kind and pair of sites and actors
        self.live: dict[tuple[int, str, int], TracedObject] = {}  # by rank, kind and ident
        self.devices: dict[ActorId, int] = {}  # of the streams and pipes
        self.pipes: dict[ActorId, str] = {}  # the label of each actor that is part of a vector core or a channel
        self.complete_ranks: set[int] = set()
        self.gave_up = ""  # why the rest of the trace was not checked
        self._inner = inner
        self._actors: dict[tuple[int, int], _Actor] = {}  # by ``ActorId``
        self._hosts: dict[int, _Hosts] = collections.defaultdict(_Hosts)  # by rank
        self._keys: dict[object, Clock] = {}
        self._recent_keys: dict[object, Clock] = {}  # the oldest first
        self._last_recent_key: dict[int, object] = {}  # by actor
        self._memory: dict[int, _Memory] = {}  # by allocation
        self._import_uses: dict[int, dict[int, Access]] = {}  # by import and actor: the last access
        self._freed: collections.OrderedDict[int, _Freed] = collections.OrderedDict()  # by allocation or import
        self._flags: dict[int, dict[int, list[_FlagVersion]]] = {}  # by allocation and offset
        self._notifies: dict[int, _Notify] = {}
        self._handlers: dict[type[Record], Callable[[_Actor, Any], None]] = {
            MemoryAccess: self._access,
            Release: self._release,
            Acquire: self._acquire,
            Join: self._join,
            JoinHosts: self._join_hosts,
            NotifyRecorded: self._notify_record,
            NotifyConsumed: self._notify_wait,
            Created: self._created,
            Ended: self._ended,
            Free: self._free,
            FlagWrite: self._flag_write,
            FlagRead: self._flag_read,
            RankLeft: self._rank_left,
        }

    def run(self, entries: Iterable[TraceEntry]) -> Checker:
        try:
            for rank, number, record, is_inner in entries:
                if is_inner and not self._inner:
                    continue
                if self._inner and isinstance(record, (MemoryAccess, Free)):
                    if not is_inner:
                        continue
                    if isinstance(record, MemoryAccess):
                        record = self._only_staging_buffers(record)
                actor = self._actors.get((rank, number)) or self._new_actor(rank, number)
                self._handlers[type(record)](actor, record)
                if number < 0:
                    self._hosts[rank].moved_on[actor.index] = actor
        except _OrderUnknown as reason:
            self.gave_up = str(reason)
        return self

    def unconsumed(self) -> list[Hazard]:
        """A hazard for each notify that is still set."""
        return [
            Hazard("unconsumed", each.label, None, each.unconsumed)
            for each in self._notifies.values()
            if each.unconsumed
        ]

    def _only_staging_buffers(self, record: MemoryAccess) -> MemoryAccess:
        """A schedule also uses the program's own buffers, but those are for the program's checker."""
        ranges = [
            each
            for each in record.ranges
            if (memory := self._memory.get(each.allocation)) and memory.resource.kind == "stage"
        ]
        return MemoryAccess(record.site, record.what, ranges)

    def _new_actor(self, rank: int, number: int) -> _Actor:
        actor = _Actor(ActorId(rank, number), len(self.actors))
        self._actors[actor.id] = actor
        self.actors.append(actor.id)
        return actor

    def _found(self, hazard: Hazard) -> None:
        if len(self.hazards) < _HAZARDS_KEPT:
            key = (hazard.kind, *sorted([(each.actor, each.site, each.mode) for each in hazard.accesses]))
            self.hazards.setdefault(key, hazard)

    # Order.

    def _release(self, actor: _Actor, record: Release) -> None:
        keys = self._recent_keys if record.lifetime == RECENT else self._keys
        past = actor.publish()
        if record.key in keys:
            past = keys[record.key].merged(past)
        keys[record.key] = past
        if record.lifetime == RECENT:
            self._last_recent_key[actor.index] = record.key
            if len(keys) > 1.1 * (_RECENT_KEYS_KEPT + len(self._last_recent_key)):
                self._forget_old_keys()

    def _forget_old_keys(self) -> None:
        """An actor's last key is kept: it may be a barrier's, at which the actor still waits for the others."""
        old_keys = list(self._recent_keys)[:-_RECENT_KEYS_KEPT]
        for key in set(old_keys) - set(self._last_recent_key.values()):
            del self._recent_keys[key]

    def _acquire(self, actor: _Actor, record: Acquire) -> None:
        if record.lifetime == ONCE:
            past = self._keys.pop(record.key, None)
        elif record.lifetime == RECENT:
            past = self._recent_keys.get(record.key)
        else:
            past = self._keys.get(record.key)
        if past is not None:
            actor.learn(past)
        elif record.lifetime != OPTIONAL:
            raise _OrderUnknown(
                "a rank waited for something not on record: of another job, of a killed rank, or long past"
            )

    def _join(self, actor: _Actor, record: Join) -> None:
        if other := self._actors.get((actor.id.rank, record.other)):
            actor.learn(other.publish())

    def _join_hosts(self, actor: _Actor, record: JoinHosts) -> None:
        hosts = self._hosts[actor.id.rank]
        for host in hosts.moved_on.values():
            hosts.past = hosts.past.merged(host.publish())
        hosts.moved_on.clear()
        actor.learn(hosts.past)

    def _flag_write(self, actor: _Actor, record: FlagWrite) -> None:
        flags = self._flags.setdefault(record.allocation, {})
        versions = flags.setdefault(record.offset, [_FlagVersion(0, NOTHING_SEEN)])
        versions.append(_FlagVersion(record.old, versions[-1].past.merged(actor.publish())))
        if len(versions) > _FLAG_WRITES_KEPT:
            del versions[0]

    def _flag_read(self, actor: _Actor, record: FlagRead) -> None:
        if versions := self._flags.get(record.allocation, {}).get(record.offset):
            actor.learn(_cause_of(record, versions).past)
        memory = self._memory.get(record.allocation)
        write = memory.history.last_write(record.offset) if memory else None
        if write and not actor.comes_after(write):  # a copy or a kernel may have set the flag
            actor.learn(self._actors[self.actors[write.actor]].publish())

    def _notify_record(self, actor: _Actor, record: NotifyRecorded) -> None:
        notify = self._notifies.get(record.notify)
        if notify is None:
            notify = self._notifies[record.notify] = _Notify(record.label)
        step = actor.step(record.site, "records")
        is_lost = notify.unconsumed or (notify.last_wait and not actor.comes_after(notify.last_wait))
        if is_lost:
            self._found(Hazard("lost-signal", record.label, notify.last_record, step))
        notify.unconsumed = notify.last_record = step
        past = actor.publish()
        if is_lost:  # or else this record comes after the last wait, and so after the earlier records
            past = past.merged(notify.past)
        notify.past = past
        notify.surplus += 1

    def _notify_wait(self, actor: _Actor, record: NotifyConsumed) -> None:
        notify = self._notifies.get(record.notify)
        if notify is None or not notify.surplus:
            raise _OrderUnknown(
                "a wait was released by a record that is not on record: of another job, or of a rank that was killed"
            )
        actor.learn(notify.past)
        notify.surplus -= 1
        notify.unconsumed = None
        notify.last_wait = actor.step(0, "waits")

    # Memory.

    def _access(self, actor: _Actor, record: MemoryAccess) -> None:
        for allocation, handle, start, end, mode in record.ranges:
            access = Access(actor.epoch, actor.index, mode, start, end, record.site, record.what)
            if freed := self._freed.get(handle) or self._freed.get(allocation):
                self._found(Hazard("use-after-free", freed.resource, freed.free, access))
            elif start < end and (memory := self._memory.get(allocation)):
                conflicts = memory.history.add(access, actor.clock)
                for rival in conflicts.rivals:
                    self._found(Hazard("race", memory.resource, rival, access))
                if conflicts.reads_unwritten and memory.resource.kind != "communicator":
                    self._found(Hazard("uninitialized-read", memory.resource, None, access))
                if handle:
                    self._import_uses.setdefault(handle, {})[actor.index] = access

    def _free(self, actor: _Actor, record: Free) -> None:
        import_uses = self._import_uses.pop(record.handle, {})
        memory = self._memory.get(record.allocation)
        if memory is None:
            return
        if record.handle:
            free = actor.step(record.site, "closes its import of")
            unordered = [use for use in import_uses.values() if not actor.comes_after(use)]
        else:
            free = actor.step(record.site, "frees")
            unordered = memory.history.unordered_uses(free, actor.clock)
        for use in unordered:
            self._found(Hazard("use-after-free", memory.resource, free, use))
        self._freed[record.handle or record.allocation] = _Freed(memory.resource, free)
        if len(self._freed) > _FREES_KEPT:
            self._freed.popitem(last=False)

    # Lifetimes.

    def _created(self, actor: _Actor, record: Created) -> None:
        rank = actor.id.rank
        if record.kind in ("stream", "pipe"):
            self.devices[ActorId(rank, record.ident)] = record.device
        if record.kind == "pipe":
            self.pipes[ActorId(rank, record.ident)] = record.name
            return
        resource = TracedObject(rank, *record)
        self.live[rank, record.kind, record.ident] = resource
        if record.length:
            self._memory[record.ident] = _Memory(resource, History(record.offset, record.offset + record.length))

    def _ended(self, actor: _Actor, record: Ended) -> None:
        self.live.pop((actor.id.rank, record.kind, record.ident), None)
        if record.kind == "notify":
            notify = self._notifies.pop(record.ident, None)
            if notify and notify.unconsumed:
                self._found(Hazard("unconsumed", notify.label, None, notify.unconsumed))
        elif record.kind != "stream":
            self.live.pop((actor.id.rank, "exported buffer", record.ident), None)
            self._memory.pop(record.ident, None)
            self._flags.pop(record.ident, None)

    def _rank_left(self, actor: _Actor, record: RankLeft) -> None:
        self.complete_ranks.add(actor.id.rank)


def _cause_of(read: FlagRead, versions: list[_FlagVersion]) -> _FlagVersion:
    """The last write of a flag that a read is sure to come after.

    A wait could have ended as soon as its condition became true, so the writes after that moment order nothing.
    """
    if read.until is None:
        return versions[-1]
    _, holds = TESTS[read.until]
    for version in reversed(versions[1:]):
        if not holds(version.old, read.wanted):
            return version
    return versions[0]
