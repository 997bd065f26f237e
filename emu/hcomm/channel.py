"""Channels: one end of a link to a peer, with its notifies and the peer's memory."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from emu.comm.handle_exchange import Offer
from emu.comm.state import Group, HasGroup, group_of
from emu.core.device_context import Handle
from emu.errors import EmuError, HcclCode
from emu.evidence.sync_trace import MADE
from emu.hcomm import host, memory
from emu.hcomm.constants import MAX_NOTIFIES, CommEngine, CommProtocol, below, member_of
from emu.job.task_types import TaskType
from emu.memory.buffer import Buffer, check_buffer, check_pair
from emu.memory.host import Pinned
from emu.memory.reduce import ATOMIC_TYPES, combiner
from emu.notify.notify import Notify, NotifyRecord, NotifyWait, open_notify
from emu.notify.pool import HOST, Recorder
from emu.stream import tasks
from emu.stream.executor import Engine
from emu.stream.stream import Stream

MAX_TAG_LENGTH = 255
_ALSO_ON_950 = ("uint8", "uint16", "uint32")


class Request(NamedTuple):
    peer: int
    engine: CommEngine
    protocol: CommProtocol
    notifies: int
    memory: Mapping[str, Buffer]


class Channel(Handle):
    """Its own methods act on the calling OS thread. ``Thread`` has those that enqueue."""

    peer_buffer: Buffer
    peer_memory: dict[str, Buffer]

    def __init__(self, group: Group, request: Request) -> None:
        self._group, self._request = group, request
        self._notifies: list[Notify] = []
        self._peer_notifies: list[Notify] = []
        self._nic: Stream | None = None  # carries out non-blocking transfers
        self._lock = threading.Lock()
        group.at_end(self._destroy)
        with group.place.selected():
            for index in range(request.notifies):
                self._notifies.append(
                    group.device.notify(f"{index} of the channel from {group.job_rank(request.peer)}")
                )

    @property
    def peer(self) -> int:
        return self._request.peer

    def write_nbi(self, dst: Buffer, src: Buffer, *, notify: int | None = None) -> None:
        """Start a write, and then a record of the peer's ``notify``. Nothing else is ordered after it until a fence."""
        self._start(self._writing(self._carrier(), dst, src, None, notify))

    def read_nbi(self, dst: Buffer, src: Buffer) -> None:
        self._start([self._moving(dst, src, None, writes=False)])

    def fence(self) -> None:
        """Block until the non-blocking transfers are done."""
        self._group.check()
        if self._nic:
            host.refuse_if_held(self._nic._engine)
            self._nic.synchronize()

    def record(self, index: int) -> None:
        """Set a notify of the peer's end, now."""
        member = self._group.member
        timeout, limit = host.wait_limit(self._group, None, on_host=True)
        recorder = Recorder(member.job.id, member.rank, HOST).pack()
        self._block(NotifyRecord(self._theirs(index), member.texts.caller(), timeout, limit, recorder))

    def wait(self, index: int, timeout: float | None = None) -> None:
        """Block until a notify of this end is set, and clear it."""
        limits = host.wait_limit(self._group, timeout, on_host=True)
        self._block(NotifyWait(self._ours(index), self._group.member.texts.caller(), *limits))

    def _open(self, buffer: str, shown: dict[str, str], notifies: list[str]) -> None:
        group = self._group
        self.peer_buffer, self.peer_memory = group.open(buffer), {tag: group.open(key) for tag, key in shown.items()}
        self._peer_notifies = [open_notify(group.place, key) for key in notifies]

    def _block(self, wait: NotifyRecord | NotifyWait) -> None:
        member, wait.code = self._group.member, HcclCode.TIMEOUT
        if member.journal:
            wait.before(member.journal)
        member.block(wait)
        if member.journal:
            wait.after(member.journal)

    def _ours(self, index: int) -> Notify:
        self._group.check()
        return self._notifies[below(len(self._notifies), index, "the index of this end's notify")]

    def _theirs(self, index: int) -> Notify:
        self._group.check()
        return self._peer_notifies[below(len(self._peer_notifies), index, "the index of the peer's notify")]

    def _carrier(self) -> Engine:
        with self._lock, self._group.place.selected():
            if self._nic is None:
                group = self._group
                label = f"non-blocking transfer with rank {group.job_rank(self.peer)}"
                self._nic = group.device.stream(label)
                if journal := group.member.journal:
                    journal.add(MADE, 0, "pipe", self._nic.id, label, group.device.id)
            return self._nic._engine

    def _start(self, work: list[tasks.Task]) -> None:
        host.submit(self._carrier(), work, self._group.member.texts.caller())

    def _writing(
        self, engine: Engine, dst: Buffer, src: Buffer, op: str | None, notify: int | None
    ) -> list[tasks.Task]:
        move = self._moving(dst, src, op, writes=True)
        return [move] if notify is None else [move, recording(self._group, self._theirs(notify), engine)]

    def _moving(self, dst: Buffer, src: Buffer, op: str | None, *, writes: bool) -> tasks.Task:
        verb, (remote, local) = ("write", (dst, src)) if writes else ("read", (src, dst))
        task = moving(self._group, verb, dst, src, op)
        if remote._region.owner != self.peer_buffer._region.owner or local._region.owner != self._group.owner:
            sides = "dst is the peer's memory, and src" if writes else "src is the peer's memory, and dst"
            message = f"in a {verb} on the channel to rank {self._group.job_rank(self.peer)}, {sides} this rank's"
            raise EmuError(message, HcclCode.PARA)
        if op is None and self._request.protocol == CommProtocol.COMM_PROTOCOL_ROCE:
            task.type = TaskType.RDMA_SEND
        return task

    def _destroy(self) -> None:
        with self._group.place.selected():
            if self._nic:
                self._nic.destroy()
        for notify in self._notifies + self._peer_notifies:
            notify.destroy()

    def __repr__(self) -> str:
        return f"<channel to rank {self.peer} of communicator {self._group.name!r}>"


def moving(group: Group, verb: str, dst: Buffer, src: Buffer, op: str | None) -> tasks.Task:
    group.check()
    check_pair(verb, dst, src)
    if op is None:
        return tasks.Copy(dst, src)
    types = ATOMIC_TYPES + _ALSO_ON_950 * (group.soc == "950" and verb == "write")
    if op not in ("sum", "max", "min") or dst.dtype.name not in types or isinstance(dst._region, Pinned):
        raise EmuError(
            f"a {verb} reduces {', '.join(types)} by sum, max or min; not {dst.dtype} by {op}", HcclCode.PARA
        )
    return tasks.Reduce(dst, src, combiner(op, dst.dtype))


def recording(group: Group, notify: Notify, engine: Engine) -> tasks.Task:
    record = NotifyRecord(notify, group.member.texts.caller(), *host.wait_limit(group, None), engine.recorder)
    return tasks.Blocking(TaskType.NOTIFY_RECORD, record)


def channels(
    comm: HasGroup,
    peers: Iterable[int],
    *,
    notifies: int = 3,
    memory: Mapping[str, Buffer] | None = None,
    engine: int = CommEngine.COMM_ENGINE_CPU_TS,
    protocol: int = CommProtocol.COMM_PROTOCOL_HCCS,
) -> list[Channel]:
    """A channel to each peer, who must ask for it too. ``memory`` is shown to them, by tag, in ``peer_memory``."""
    kinds = member_of(CommEngine, engine), member_of(CommProtocol, protocol)
    return acquire(group_of(comm), [Request(peer, *kinds, notifies, dict(memory or {})) for peer in peers])


def _made(group: Group) -> dict[tuple[int, CommEngine, CommProtocol], Channel]:
    return {}


def acquire(group: Group, requests: Sequence[Request]) -> list[Channel]:
    """One that was made before, for the same peer, engine and protocol, is given again."""
    made = group.part(_made)
    for request in requests:
        _check(group, request, made.get(request[:3]))
    new = {request[:3]: request for request in requests if request[:3] not in made}
    keys = {key: {tag: memory.export(group, each, "memory=") for tag, each in new[key].memory.items()} for key in new}
    ends = {key: Channel(group, request) for key, request in new.items()}
    offers: dict[int, dict[str, object]] = {}
    for key, end in ends.items():
        own = group.part(memory.own_buffer).export()
        offers.setdefault(end.peer, {})[_kind(key)] = [own, keys[key], [each.export() for each in end._notifies]]

    def take(peer: int, theirs: dict[str, Any]) -> None:
        if theirs.keys() != offers[peer].keys():
            raise EmuError(
                f"rank {group.job_rank(group.index)} asked for {' and '.join(offers[peer])}, but "
                f"rank {group.job_rank(peer)} for {' and '.join(theirs)} (EI0005)",
                HcclCode.PARA,
            )
        for key, end in ends.items():
            if end.peer == peer:
                end._open(*theirs[_kind(key)])

    Offer(group, "acquire a channel", offers).settle(take)
    made.update(ends)
    return [made[request[:3]] for request in requests]


def _kind(key: tuple[int, CommEngine, CommProtocol]) -> str:
    return f"{key[2].name} on {key[1].name}"


def _check(group: Group, request: Request, earlier: Channel | None) -> None:
    if below(group.size, request.peer, "the peer") == group.index:
        raise EmuError("a rank cannot have a channel to itself", HcclCode.PARA)
    below(MAX_NOTIFIES + 1, request.notifies, "the number of notifies")
    for tag, shown in request.memory.items():
        check_tag(tag)
        check_buffer("memory=", shown)
    if earlier and (
        request.notifies > len(earlier._notifies) or not _ranges(request.memory) <= _ranges(earlier._request.memory)
    ):
        raise EmuError(f"{earlier!r} is reused, and was made with fewer notifies or other memory", HcclCode.PARA)


def _ranges(shown: Mapping[str, Buffer]) -> set[object]:
    return {(tag, each._region, each._offset, each.nbytes, each.dtype) for tag, each in shown.items()}


def check_tag(tag: str) -> None:
    if not (isinstance(tag, str) and len(tag) <= MAX_TAG_LENGTH):
        raise EmuError(f"a tag is a string of at most {MAX_TAG_LENGTH} characters, not {tag!r:.60}", HcclCode.PARA)
