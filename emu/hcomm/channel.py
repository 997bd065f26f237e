"""Channels: one end of a link to a peer, with its notifies and the peer's memory."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from emu.comm.handle_exchange import HandleExchange
from emu.comm.state import CommState, HasCommState, state_of
from emu.core.device_context import Handle
from emu.core.safepoints import api_call
from emu.errors import EmuError, HcclCode
from emu.hcomm import host, memory
from emu.hcomm.constants import MAX_NOTIFIES, CommEngine, CommProtocol, below, member_of
from emu.memory.buffer import Buffer, check_buffer, check_pair
from emu.memory.host import Pinned
from emu.memory.reduce import ATOMIC_TYPES, combiner
from emu.notify.notify import Notify, NotifyRecord, NotifyWait, open_notify
from emu.notify.pool import HOST, Recorder
from emu.stream import operations
from emu.stream.executor import StreamExecutor
from emu.stream.stream import Stream
from emu.stream.task import Operation

MAX_TAG_LENGTH = 255
_ALSO_ON_950 = ("uint8", "uint16", "uint32")


class ChannelRequest(NamedTuple):
    peer: int
    engine: CommEngine
    protocol: CommProtocol
    notifies: int
    memory: Mapping[str, Buffer]


class Channel(Handle):
    """Its own methods act on the calling OS thread. ``Thread`` has those that enqueue."""

    peer_buffer: Buffer
    peer_memory: dict[str, Buffer]

    def __init__(self, comm_state: CommState, request: ChannelRequest) -> None:
        self.comm_state, self._request = comm_state, request
        self.notifies: list[Notify] = []
        self._peer_notifies: list[Notify] = []
        self.nic_stream: Stream | None = None  # carries out non-blocking transfers
        self._lock = threading.Lock()
        comm_state.at_end(self._destroy)
        with comm_state.device_context.selected():
            for index in range(request.notifies):
                self.notifies.append(
                    comm_state.device.notify(f"{index} of the channel from {comm_state.job_rank(request.peer)}")
                )

    @property
    def peer(self) -> int:
        return self._request.peer

    @api_call
    def write_nbi(self, dst: Buffer, src: Buffer, *, notify: int | None = None) -> None:
        """Start a write, and then a record of the peer's ``notify``. Nothing else is ordered after it until a fence."""
        host.submit_or_hold(self.carrier(), self.write_operations(dst, src, None, notify))

    @api_call
    def read_nbi(self, dst: Buffer, src: Buffer) -> None:
        read = self.move_operation(dst, src, None, writes=False)
        host.submit_or_hold(self.carrier(), [read])

    @api_call
    def fence(self) -> None:
        """Block until the non-blocking transfers are done."""
        self.comm_state.check()
        if self.nic_stream:
            host.refuse_if_held(self.nic_stream.executor)
            self.nic_stream.synchronize()

    @api_call
    def record(self, index: int) -> None:
        """Set a notify of the peer's end, now."""
        rank_context = self.comm_state.rank_context
        notify = self.peer_notify(index)
        site = rank_context.strings.caller()
        recorder = Recorder(rank_context.job.id, rank_context.rank, HOST).pack()
        record = NotifyRecord(notify, site, *host.wait_limit(self.comm_state, None, on_host=True), recorder)
        record.code = HcclCode.TIMEOUT
        if rank_context.sync_trace:
            rank_context.sync_trace.notify_record(site, notify.ident, str(notify))
        rank_context.block(record)

    @api_call
    def wait(self, index: int, timeout: float | None = None) -> None:
        """Block until a notify of this end is set, and clear it."""
        rank_context = self.comm_state.rank_context
        notify = self.own_notify(index)
        limit = host.wait_limit(self.comm_state, timeout, on_host=True)
        wait = NotifyWait(notify, rank_context.strings.caller(), *limit)
        wait.code = HcclCode.TIMEOUT
        rank_context.block(wait)
        if rank_context.sync_trace:
            rank_context.sync_trace.notify_wait(notify.ident)

    def _open(self, buffer: str, shown: dict[str, str], notifies: list[str]) -> None:
        comm_state = self.comm_state
        self.peer_buffer, self.peer_memory = (
            comm_state.open(buffer),
            {tag: comm_state.open(key) for tag, key in shown.items()},
        )
        self._peer_notifies = [open_notify(comm_state.device_context, key) for key in notifies]

    def own_notify(self, index: int) -> Notify:
        self.comm_state.check()
        return self.notifies[below(len(self.notifies), index, "the index of this end's notify")]

    def peer_notify(self, index: int) -> Notify:
        self.comm_state.check()
        return self._peer_notifies[below(len(self._peer_notifies), index, "the index of the peer's notify")]

    def carrier(self) -> StreamExecutor:
        with self._lock, self.comm_state.device_context.selected():
            if self.nic_stream is None:
                comm_state = self.comm_state
                label = f"non-blocking transfer with rank {comm_state.job_rank(self.peer)}"
                self.nic_stream = comm_state.device.stream(label)
                if sync_trace := comm_state.rank_context.sync_trace:
                    sync_trace.created(0, "pipe", self.nic_stream.id, label, comm_state.device.physical_id)
            return self.nic_stream.executor

    def write_operations(self, dst: Buffer, src: Buffer, op: str | None, notify: int | None) -> list[Operation]:
        move = self.move_operation(dst, src, op, writes=True)
        return [move] if notify is None else [move, record_operation(self.comm_state, self.peer_notify(notify))]

    def move_operation(self, dst: Buffer, src: Buffer, op: str | None, *, writes: bool) -> Operation:
        verb = "write" if writes else "read"
        remote, local = (dst, src) if writes else (src, dst)
        is_rdma = self._request.protocol == CommProtocol.COMM_PROTOCOL_ROCE
        operation = copy_or_reduce(self.comm_state, verb, dst, src, op, is_rdma=is_rdma)
        if remote.region.owner != self.peer_buffer.region.owner or local.region.owner != self.comm_state.owner:
            sides = "dst is the peer's memory, and src" if writes else "src is the peer's memory, and dst"
            message = f"in a {verb} on the channel to rank {self.comm_state.job_rank(self.peer)}, {sides} this rank's"
            raise EmuError(message, HcclCode.PARA)
        return operation

    def _destroy(self) -> None:
        with self.comm_state.device_context.selected():
            if self.nic_stream:
                self.nic_stream.destroy()
        for notify in self.notifies + self._peer_notifies:
            notify.destroy()

    def __repr__(self) -> str:
        return f"<channel to rank {self.peer} of communicator {self.comm_state.name!r}>"


def copy_or_reduce(
    comm_state: CommState, verb: str, dst: Buffer, src: Buffer, op: str | None, *, is_rdma: bool = False
) -> Operation:
    comm_state.check()
    check_pair(verb, dst, src)
    site = comm_state.rank_context.strings.caller()
    if op is None:
        return operations.Copy(site, dst, src, is_rdma)
    types: tuple[str, ...] = ATOMIC_TYPES
    if comm_state.soc == "950" and verb == "write":
        types += _ALSO_ON_950
    if op not in ("sum", "max", "min") or dst.dtype.name not in types or isinstance(dst.region, Pinned):
        raise EmuError(
            f"a {verb} reduces {', '.join(types)} by sum, max or min; not {dst.dtype} by {op}", HcclCode.PARA
        )
    return operations.Reduce(site, dst, src, combiner(op, dst.dtype))


def record_operation(comm_state: CommState, notify: Notify) -> Operation:
    return operations.RecordNotify(comm_state.rank_context.strings.caller(), notify, *host.wait_limit(comm_state, None))


@api_call
def channels(
    comm: HasCommState,
    peers: Iterable[int],
    *,
    notifies: int = 3,
    memory: Mapping[str, Buffer] | None = None,
    engine: int = CommEngine.COMM_ENGINE_CPU_TS,
    protocol: int = CommProtocol.COMM_PROTOCOL_HCCS,
) -> list[Channel]:
    """A channel to each peer, who must ask for it too. ``memory`` is shown to them, by tag, in ``peer_memory``."""
    kinds = member_of(CommEngine, engine), member_of(CommProtocol, protocol)
    return acquire(state_of(comm), [ChannelRequest(peer, *kinds, notifies, dict(memory or {})) for peer in peers])


def _made(comm_state: CommState) -> dict[tuple[int, CommEngine, CommProtocol], Channel]:
    return {}


def acquire(comm_state: CommState, requests: Sequence[ChannelRequest]) -> list[Channel]:
    """One that was made before, for the same peer, engine and protocol, is given again."""
    made = comm_state.part(_made)
    for request in requests:
        _check(comm_state, request, made.get(request[:3]))
    new = {request[:3]: request for request in requests if request[:3] not in made}
    keys = {
        key: {tag: memory.export(comm_state, each, "memory=") for tag, each in new[key].memory.items()} for key in new
    }
    ends = {key: Channel(comm_state, request) for key, request in new.items()}
    offers: dict[int, dict[str, object]] = {}
    for key, end in ends.items():
        own = comm_state.part(memory.own_buffer).export()
        offers.setdefault(end.peer, {})[_kind(key)] = [own, keys[key], [each.export() for each in end.notifies]]

    def take(peer: int, theirs: dict[str, Any]) -> None:
        if theirs.keys() != offers[peer].keys():
            raise EmuError(
                f"rank {comm_state.job_rank(comm_state.index)} asked for {' and '.join(offers[peer])}, but "
                f"rank {comm_state.job_rank(peer)} for {' and '.join(theirs)} (EI0005)",
                HcclCode.PARA,
            )
        for key, end in ends.items():
            if end.peer == peer:
                end._open(*theirs[_kind(key)])

    HandleExchange(comm_state, "acquire a channel", offers).settle(take)
    made.update(ends)
    return [made[request[:3]] for request in requests]


def _kind(key: tuple[int, CommEngine, CommProtocol]) -> str:
    return f"{key[2].name} on {key[1].name}"


def _check(comm_state: CommState, request: ChannelRequest, earlier: Channel | None) -> None:
    if below(comm_state.size, request.peer, "the peer") == comm_state.index:
        raise EmuError("a rank cannot have a channel to itself", HcclCode.PARA)
    below(MAX_NOTIFIES + 1, request.notifies, "the number of notifies")
    for tag, shown in request.memory.items():
        check_tag(tag)
        check_buffer("memory=", shown)
    if earlier and (
        request.notifies > len(earlier.notifies) or not _ranges(request.memory) <= _ranges(earlier._request.memory)
    ):
        raise EmuError(f"{earlier!r} is reused, and was made with fewer notifies or other memory", HcclCode.PARA)


def _ranges(shown: Mapping[str, Buffer]) -> set[object]:
    return {(tag, each.region, each.offset, each.nbytes, each.dtype) for tag, each in shown.items()}


def check_tag(tag: str) -> None:
    if not (isinstance(tag, str) and len(tag) <= MAX_TAG_LENGTH):
        raise EmuError(f"a tag is a string of at most {MAX_TAG_LENGTH} characters, not {tag!r:.60}", HcclCode.PARA)
