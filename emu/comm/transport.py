"""What the hardware's schedules run on: each member's buffer, and notifies to and from its peers."""

from __future__ import annotations

import json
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


class Transport:
    """The buffer has two halves of ``HCCL_BUFFSIZE``: the data, and room for what RDMA reads before it is reduced."""

    def __init__(self, comm_state: CommState, links: Iterable[Link], lanes: int) -> None:
        self.comm_state = comm_state
        device, self._half = comm_state.device, comm_state.config.buffer_bytes
        self._arena = OwnArena(comm_state.rank_context.new_uid(), 2 * self._half)
        self._backed = [0, 0]
        if sync_trace := comm_state.rank_context.sync_trace:
            facts = (
                self._arena.ident,
                f"HCCL_BUFFSIZE of {comm_state.name}",
                device.physical_id,
                HEADER,
                2 * self._half,
            )
            sync_trace.created(comm_state.rank_context.strings.caller(), "stage", *facts)
        self._peers: dict[int, tuple[Arena, dict[str, str]]] = {}
        self._opened: dict[Link, Notify] = {}
        self.incoming: dict[Link, Notify] = {}
        self.rings: list[Ring] = []
        try:
            for kind, peer, lane in links:
                self.incoming[Link(kind, peer, lane)] = device.notify(
                    f"{comm_state.name[:100]}: {kind} from {peer}" + f", ring {lane}" * bool(lane)
                )
            for lane in range(1, lanes):
                stream = device.stream(f"{comm_state.name[:100]}: ring {lane}")
                self.rings.append(
                    Ring(stream, device.notify(f"ringSignalAux[{lane - 1}]"), device.notify(f"ringSignal[{lane - 1}]"))
                )
            keys = {repr(link): notify.export() for link, notify in self.incoming.items()}
            files.write(self._file(comm_state.index), json.dumps([self._arena.segment.name, keys]).encode(), 0)
        except BaseException:
            self.destroy()
            raise

    def _file(self, index: int) -> str:
        uid = self.comm_state.roster.uid
        return self.comm_state.rank_context.job.file(f"links-{uid.rank:x}-{uid.serial:x}-{index}", uid.job)

    def _peer(self, index: int) -> tuple[Arena, dict[str, str]]:
        if index not in self._peers:
            if not (data := files.read(self._file(index))):
                raise EmuError(
                    f"rank {self.comm_state.job_rank(index)} has destroyed the communicator", AclCode.INVALID_HANDLE
                )
            name, keys = json.loads(data)
            self._peers[index] = (Arena.open(name), keys)
        return self._peers[index]

    def outgoing(self, link: Link) -> Notify:
        """The peer's notify that this member records."""
        if link not in self._opened:
            kind, peer, lane = link
            self._opened[link] = self.comm_state.device.open_notify(
                self._peer(peer)[1][repr(Link(kind, self.comm_state.index, lane))]
            )
        return self._opened[link]

    def buffer(self, index: int, dtype: np.dtype[Any], *, half: int = 0) -> Buffer:
        comm_state = self.comm_state
        arena = self._arena if index == comm_state.index else self._peer(index)[0]
        region = Region(
            comm_state.device_context,
            arena,
            HEADER + half * self._half,
            self._half,
            f"{comm_state.name} of rank {index}",
        )
        region.ident = arena.ident
        return Buffer(region, region.offset, self._half, dtype)

    def back(self, half: int, nbytes: int) -> None:
        """Make sure of memory for the first bytes of one of this member's halves."""
        if nbytes > self._backed[half]:
            self._arena.segment.reserve(HEADER + half * self._half + self._backed[half], nbytes - self._backed[half])
            self._backed[half] = nbytes

    def destroy(self) -> None:
        for stream, *signals in self.rings:
            self.comm_state.device.forget_stream(stream)  # not destroy(), which needs the device to be current
            stream.executor.close()
            for signal in signals:
                signal.destroy()
        for notify in self.incoming.values():
            notify.destroy()
        if sync_trace := self.comm_state.rank_context.sync_trace:
            sync_trace.ended("stage", self._arena.ident)
        self._arena.segment.release(HEADER, 2 * self._half)
        self._arena.segment.unlink()
        files.unlink(self._file(self.comm_state.index))
