"""What the hardware's schedules run on: each member's buffer, and notifies to and from its peers."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from emu.comm.state import CommState
from emu.errors import AclCode, EmuError
from emu.ipc import files
from emu.memory.arena import HEADER, Arena, OwnArena
from emu.memory.buffer import Buffer
from emu.memory.region import Region
from emu.notify.notify import Notify
from emu.stream.stream import Stream


class Link(NamedTuple):
    """Names one notify between two members."""

    kind: str  # "ready" or "done"
    peer: int
    lane: int


class Ring(NamedTuple):
    """The stream of a multi-ring's further ring, and the notifies by which it parts from the program's and rejoins."""

    stream: Stream
    fork: Notify
    join: Notify


class _Peer(NamedTuple):
    arena: Arena
    notify_keys: dict[str, str]  # by the repr of the link, as the peer names it


class Transport:
    """Owns one member's buffer, its incoming notifies and its rings' streams, and keeps its peers' open.

    The buffer has two halves of ``HCCL_BUFFSIZE``: the data, and room for what RDMA reads before it is reduced.
    Any thread that plans a call may use the transport. The lock guards what is opened or backed at first use.
    """

    def __init__(self, comm_state: CommState, links: Iterable[Link], lanes: int) -> None:
        self.comm_state = comm_state
        self.incoming: dict[Link, Notify] = {}
        self.rings: list[Ring] = []
        self._half_bytes = comm_state.config.buffer_bytes
        self._arena = OwnArena(comm_state.rank_context.new_uid(), 2 * self._half_bytes)
        self._lock = threading.RLock()
        self._backed_bytes = [0, 0]  # of each half
        self._peers: dict[int, _Peer] = {}
        self._outgoing: dict[Link, Notify] = {}
        if sync_trace := comm_state.rank_context.sync_trace:
            site = comm_state.rank_context.strings.caller()
            name = f"HCCL_BUFFSIZE of {comm_state.name}"
            device = comm_state.device.physical_id
            sync_trace.created(site, "stage", self._arena.ident, name, device, HEADER, 2 * self._half_bytes)
        try:
            for link in links:
                self.incoming[link] = self._make_notify(link)
            for lane in range(1, lanes):
                self.rings.append(self._make_ring(lane))
            keys = {repr(link): notify.export() for link, notify in self.incoming.items()}
            files.write(self._file(comm_state.index), json.dumps([self._arena.segment.name, keys]).encode(), 0)
        except BaseException:
            self.destroy()
            raise

    def _make_notify(self, link: Link) -> Notify:
        name = f"{self.comm_state.name[:100]}: {link.kind} from {link.peer}"
        if link.lane:
            name += f", ring {link.lane}"
        return self.comm_state.device.notify(name)

    def _make_ring(self, lane: int) -> Ring:
        device = self.comm_state.device
        return Ring(
            stream=device.stream(f"{self.comm_state.name[:100]}: ring {lane}"),
            fork=device.notify(f"ringSignalAux[{lane - 1}]"),
            join=device.notify(f"ringSignal[{lane - 1}]"),
        )

    def _file(self, index: int) -> str:
        """Where that member publishes the names of its buffer and its notifies."""
        uid = self.comm_state.roster.uid
        return self.comm_state.rank_context.job.file(f"links-{uid.rank:x}-{uid.serial:x}-{index}", uid.job)

    def _peer(self, index: int) -> _Peer:
        with self._lock:
            if index not in self._peers:
                data = files.read(self._file(index))
                if not data:
                    message = f"rank {self.comm_state.job_rank(index)} has destroyed the communicator"
                    raise EmuError(message, AclCode.RT_INVALID_HANDLE)
                arena_name, notify_keys = json.loads(data)
                self._peers[index] = _Peer(Arena.open(arena_name), notify_keys)
            return self._peers[index]

    def outgoing(self, link: Link) -> Notify:
        """The peer's notify that this member records."""
        with self._lock:
            if link not in self._outgoing:
                as_the_peer_sees_it = link._replace(peer=self.comm_state.index)
                key = self._peer(link.peer).notify_keys[repr(as_the_peer_sees_it)]
                self._outgoing[link] = self.comm_state.device.open_notify(key)
            return self._outgoing[link]

    def buffer(self, index: int, dtype: np.dtype[Any], *, half: int = 0) -> Buffer:
        """One half of that member's buffer."""
        comm_state = self.comm_state
        arena = self._arena if index == comm_state.index else self._peer(index).arena
        offset = HEADER + half * self._half_bytes
        name = f"{comm_state.name} of rank {index}"
        region = Region(comm_state.device_context, arena, offset, self._half_bytes, name)
        region.ident = arena.ident
        return Buffer(region, offset, self._half_bytes, dtype)

    def back(self, half: int, nbytes: int) -> None:
        """Make sure of memory for the first bytes of one of this member's halves."""
        with self._lock:
            backed = self._backed_bytes[half]
            if nbytes > backed:
                self._arena.segment.reserve(HEADER + half * self._half_bytes + backed, nbytes - backed)
                self._backed_bytes[half] = nbytes

    def destroy(self) -> None:
        for ring in self.rings:
            self.comm_state.device.forget_stream(ring.stream)  # not destroy(), which needs the device to be current
            ring.stream.executor.close()
            ring.fork.give_back()
            ring.join.give_back()
        for notify in self.incoming.values():
            notify.give_back()
        if sync_trace := self.comm_state.rank_context.sync_trace:
            sync_trace.ended("stage", self._arena.ident)
        self._arena.segment.release(HEADER, 2 * self._half_bytes)
        self._arena.segment.unlink()
        files.unlink(self._file(self.comm_state.index))
