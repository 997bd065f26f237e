"""A communicator's operations. Each only enqueues: on ``stream``, or else on the device's default stream."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from emu.collective import arguments
from emu.collective.arguments import bad
from emu.collective.calls import NO_ROOT, Vectors
from emu.collective.collectives import CachedCall, Collectives, check_both
from emu.collective.rules import NO_OP, check_types
from emu.collective.transfers import Item, Transfers
from emu.comm.state import CommState
from emu.core.device_context import Handle
from emu.errors import AclCode, EmuError, HcclCode
from emu.evidence.roster import ident_of
from emu.memory.buffer import Buffer, overlap
from emu.stream.stream import Stream

_CALLS_CACHED = 256


class CollectiveMethods(Handle):
    def __init__(self, comm_state: CommState) -> None:
        self._rank, self._size, self._name = comm_state.index, comm_state.size, comm_state.name
        collectives = Collectives(comm_state)
        self.parts: tuple[CommState, Collectives, Transfers] | None = (comm_state, collectives, Transfers(comm_state))
        self._rank_context = comm_state.rank_context
        self._cached_calls: dict[tuple[object, ...], CachedCall] = {}
        comm_state.explain_mismatch = collectives.explain_mismatch

    def all_reduce(self, send: Buffer, recv: Buffer, op: str = "sum", *, stream: Stream | None = None) -> None:
        """Every rank gets the reduction of all ranks' ``send``."""
        if not self._repeat("all_reduce", stream, send, recv, op):
            send, recv = arguments.pair("all_reduce", send, recv, (1, 1))
            self._collective("all_reduce", stream, send, recv, send.array.size, str(op))

    def reduce(
        self, send: Buffer, recv: Buffer | None, op: str = "sum", root: int = 0, *, stream: Stream | None = None
    ) -> None:
        """Only ``root`` gets the reduction; elsewhere ``recv`` is ignored."""
        root = arguments.rank_of("reduce", "root", root, self._size)
        send, recv = arguments.pair("reduce", send, recv if root == self._rank else send, (1, 1))
        self._collective("reduce", stream, send, recv if root == self._rank else None, send.size, str(op), root)

    def broadcast(self, buffer: Buffer, root: int = 0, *, stream: Stream | None = None) -> None:
        """Every rank gets ``root``'s ``buffer``."""
        root = arguments.rank_of("broadcast", "root", root, self._size)
        buffer = arguments.buffer("broadcast", "buffer", buffer)
        send, recv = (buffer, None) if root == self._rank else (None, buffer)
        self._collective("broadcast", stream, send, recv, buffer.size, None, root)

    def all_gather(self, send: Buffer, recv: Buffer, *, stream: Stream | None = None) -> None:
        """``recv`` gets every rank's ``send``, in rank order."""
        if not self._repeat("all_gather", stream, send, recv, None):
            send, recv = arguments.pair("all_gather", send, recv, (1, self._size))
            self._collective("all_gather", stream, send, recv, send.size, in_place_at=self._rank * send.nbytes)

    def reduce_scatter(self, send: Buffer, recv: Buffer, op: str = "sum", *, stream: Stream | None = None) -> None:
        """Rank i gets the reduction of every rank's block i."""
        if self._repeat("reduce_scatter", stream, send, recv, op):
            return
        send, recv = arguments.pair("reduce_scatter", send, recv, (self._size, 1))
        self._collective(
            "reduce_scatter", stream, send, recv, recv.size, str(op), in_place_at=-self._rank * recv.nbytes
        )

    def scatter(self, send: Buffer | None, recv: Buffer, root: int = 0, *, stream: Stream | None = None) -> None:
        """Rank i gets block i of ``root``'s ``send``; elsewhere ``send`` is ignored."""
        root = arguments.rank_of("scatter", "root", root, self._size)
        recv = arguments.buffer("scatter", "recv", recv)
        send = arguments.pair("scatter", send, recv, (self._size, 1))[0] if root == self._rank else None
        self._collective("scatter", stream, send, recv, recv.size, None, root, in_place_at=-self._rank * recv.nbytes)

    def all_to_all(self, send: Buffer, recv: Buffer, *, stream: Stream | None = None) -> None:
        """Block j of rank i's ``send`` becomes block i of rank j's ``recv``."""
        if self._repeat("all_to_all", stream, send, recv, None):
            return
        send, recv = arguments.pair("all_to_all", send, recv, (1, 1))
        if send.size % self._size:
            raise bad(f"all_to_all: {send.size} elements do not divide among {self._size} ranks")
        self._collective("all_to_all", stream, send, recv, send.size // self._size, in_place_at=None)

    def all_gather_v(
        self,
        send: Buffer,
        recv: Buffer,
        counts: Iterable[int],
        displs: Iterable[int] | None = None,
        *,
        stream: Stream | None = None,
    ) -> None:
        """Rank i's ``counts[i]`` elements go to ``displs[i]`` in every ``recv``."""
        send, recv = arguments.pair("all_gather_v", send, recv, None)
        blocks, nothing = arguments.layout("all_gather_v", "recv", recv, counts, displs, self._size), [0] * self._size
        arguments.own_block("all_gather_v", "send", send, blocks[0], self._rank)
        self._collective(
            "all_gather_v", stream, send, recv, 0, vectors=Vectors(nothing, nothing, *blocks), in_place_at=None
        )

    def reduce_scatter_v(
        self,
        send: Buffer,
        recv: Buffer,
        counts: Iterable[int],
        displs: Iterable[int] | None = None,
        op: str = "sum",
        *,
        stream: Stream | None = None,
    ) -> None:
        """Rank i gets the reduction of the ``counts[i]`` elements at ``displs[i]`` of every ``send``."""
        send, recv = arguments.pair("reduce_scatter_v", send, recv, None)
        blocks, nothing = (
            arguments.layout("reduce_scatter_v", "send", send, counts, displs, self._size),
            [0] * self._size,
        )
        arguments.own_block("reduce_scatter_v", "recv", recv, blocks[0], self._rank)
        self._collective(
            "reduce_scatter_v",
            stream,
            send,
            recv,
            0,
            str(op),
            vectors=Vectors(*blocks, nothing, nothing),
            in_place_at=None,
        )

    def all_to_all_v(
        self,
        send: Buffer,
        recv: Buffer,
        send_counts: Iterable[int],
        recv_counts: Iterable[int],
        send_displs: Iterable[int] | None = None,
        recv_displs: Iterable[int] | None = None,
        *,
        stream: Stream | None = None,
    ) -> None:
        """The counts and displacements are indexed by peer."""
        self._all_to_all("all_to_all_v", stream, send, recv, 0, (send_counts, send_displs), (recv_counts, recv_displs))

    def all_to_all_vc(self, send: Buffer, recv: Buffer, matrix: ArrayLike, *, stream: Stream | None = None) -> None:
        """``matrix[i][j]`` elements go from rank i to rank j. Blocks are packed in rank order."""
        size, rank = self._size, self._rank
        flat = arguments.numbers("all_to_all_vc", "matrix", np.asarray(matrix, object).ravel().tolist(), size * size)
        sent, wanted = flat[rank * size : (rank + 1) * size], flat[rank::size]
        self._all_to_all("all_to_all_vc", stream, send, recv, ident_of(flat), (sent, None), (wanted, None))

    def _all_to_all(
        self, operation: str, stream: Stream | None, send: Buffer, recv: Buffer, checksum: int,
        sent: tuple[Iterable[int], Iterable[int] | None], wanted: tuple[Iterable[int], Iterable[int] | None],
    ) -> None:  # fmt: skip
        send, recv = arguments.pair(operation, send, recv, None)
        vectors = Vectors(
            *arguments.layout(operation, "send", send, *sent, self._size),
            *arguments.layout(operation, "recv", recv, *wanted, self._size),
        )
        self._collective(operation, stream, send, recv, checksum, vectors=vectors, in_place_at=None)

    def barrier(self, *, stream: Stream | None = None) -> None:
        """Hold the stream until every rank's has reached its barrier."""
        stream, site = self._enter(stream)
        self.checked_parts()[1].enqueue(stream.executor, site, "barrier", (0, NO_OP), 0, None, None)

    def send(self, buffer: Buffer, peer: int, *, stream: Stream | None = None) -> None:
        """Holds the stream until ``peer`` has received."""
        self.send_or_receive("send", stream, [("send", buffer, peer)])

    def recv(self, buffer: Buffer, peer: int, *, stream: Stream | None = None) -> None:
        self.send_or_receive("recv", stream, [("recv", buffer, peer)])

    def batch_send_recv(self, items: Iterable[tuple[str, Buffer, int]], *, stream: Stream | None = None) -> None:
        """Several of ``("send", buffer, peer)`` and ``("recv", buffer, peer)`` that progress independently."""
        self.send_or_receive("batch_send_recv", stream, items)

    def send_or_receive(self, operation: str, stream: Stream | None, given: Iterable[tuple[str, Buffer, int]]) -> None:
        comm_state, _, transfers = self.checked_parts()
        stream, site = self._enter(stream)
        items = []
        for each in given if isinstance(given, Iterable) else [given]:
            if not (isinstance(each, tuple | list) and len(each) == 3 and each[0] in ("send", "recv")):
                raise bad(f"{operation}: an item is ('send', buffer, peer) or ('recv', buffer, peer), not {each!r:.80}")
            buffer, peer = (
                arguments.buffer(operation, "buffer", each[1]),
                arguments.rank_of(operation, "peer", each[2], self._size),
            )
            if buffer.size:
                items.append(
                    Item(each[0] == "send", buffer, peer, check_types(comm_state.soc, operation, buffer.dtype, None)[0])
                )
        sent, wanted = (
            [(item.dtype, item.buffer.size) for item in items if item.peer == self._rank and item.sends == side]
            for side in (True, False)
        )
        if sent != wanted:
            if operation != "batch_send_recv":
                raise EmuError(f"{operation}: a rank cannot be its own peer, except in a batch", HcclCode.NOT_SUPPORT)
            raise bad(
                f"{operation}: a rank's sends to itself and its receives from itself must match in count and type"
            )
        if items:
            transfers.enqueue(stream.executor, site, items)

    def _collective(
        self, operation: str, stream: Stream | None, send: Buffer | None, recv: Buffer | None, count: int,
        op: str | None = None, root: int = NO_ROOT, *, vectors: Vectors | None = None, in_place_at: int | None = 0,
    ) -> None:  # fmt: skip
        """``in_place_at`` is how far into ``recv`` an overlapping ``send`` should start; None forbids overlap."""
        comm_state, collectives, _ = self.checked_parts()
        given, is_own = stream, True
        stream, site = self._enter(stream)
        if not (count or vectors):
            return
        some = recv if send is None else send
        assert some is not None
        types = check_types(comm_state.soc, operation, some.array.dtype, op)
        if send is not None and recv is not None and overlap(send, recv):
            if in_place_at is None:
                raise bad(f"{operation} cannot work in place, but send and recv overlap")
            if send.offset - recv.offset != in_place_at:  # results would land on input that is still needed
                original, send, is_own = send, comm_state.device.empty(send.size, send.dtype), False
                stream.copy(send, original)
        cached = collectives.enqueue(stream.executor, site, operation, types, count, send, recv, root, vectors)
        if cached and is_own and send is not None and recv is not None and root == NO_ROOT and not vectors:
            if len(self._cached_calls) == _CALLS_CACHED:
                self._cached_calls.clear()
            self._cached_calls[operation, given, send._number(), recv._number(), op, site] = cached

    def _repeat(self, operation: str, stream: Stream | None, send: Buffer, recv: Buffer, op: str | None) -> bool:
        """Enqueue a call that this line has made before, with the same arguments, without checking them all again."""
        rank_context = self._rank_context
        try:
            cached = self._cached_calls[
                operation, stream, send._serial, recv._serial, op, rank_context.strings.caller()
            ]
        except (KeyError, AttributeError, TypeError):
            return False
        if (
            self.parts is None
            or rank_context.refusal
            or rank_context.thread.device != cached.executor.device_context.device
        ):
            return False
        check_both(send, recv)
        self.parts[1].repeat(cached, send, recv)
        return True

    def _enter(self, stream: Stream | None) -> tuple[Stream, int]:
        stream = self.checked_state().stream(stream)
        return stream, stream._enter()

    def checked_parts(self) -> tuple[CommState, Collectives, Transfers]:
        if self.parts is None:
            raise EmuError(f"communicator {self._name!r} was destroyed", AclCode.INVALID_HANDLE)
        return self.parts

    def checked_state(self) -> CommState:
        return self.checked_parts()[0]
