"""Send and recv. They are unbuffered: whichever side comes second copies, straight between the two buffers."""

from __future__ import annotations

import collections
import json
import threading
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from emu.collective.collectives import location_of, memory_at
from emu.collective.mismatch import mismatch_finding
from emu.collective.order import Order
from emu.collective.rules import DTYPES
from emu.comm.state import CommState
from emu.comm.waits import TRANSFER_TAGS, CommWait
from emu.errors import EmuError
from emu.evidence import roster
from emu.evidence.roster import BROKEN_BY, PROGRESS
from emu.evidence.sync_trace import ONCE, READ, WRITE, SyncTrace
from emu.evidence.wait_table import WaitKind
from emu.ipc.parking import Sleeper, wake
from emu.job.task_types import TaskType
from emu.memory.buffer import Buffer
from emu.stream.executor import StreamExecutor
from emu.stream.tasks import Task

# A mailbox: how many transfers are done; then for each side, how many it has posted, and the last of them.
_DONE, _SIDE_WORDS = 0, 10
_POSTED, _LOCATION, _DTYPE, _COUNT, _SITE, _STREAM = 0, slice(1, 6), 6, 7, 8, 9

Route = tuple[int, int]  # sender and receiver


class Item(NamedTuple):
    sends: bool
    buffer: Buffer
    peer: int
    dtype: int


class Transfers:
    def __init__(self, comm_state: CommState) -> None:
        self.comm_state = comm_state
        self._lock = threading.RLock()
        self.orders: dict[tuple[bool, int], Order] = collections.defaultdict(Order)

    def enqueue(self, executor: StreamExecutor, site: int, items: Sequence[Item]) -> None:
        with self._lock:
            task = _Batch(self.comm_state, items)
            orders = [self.orders[key] for key in task.queues]
            for order in orders:
                order.follow(executor, site)
            executor.push(task, site)
            for order in orders:
                order.mark(executor)


class _Batch(Task):
    """Items for one peer and direction go in order; all others independently."""

    moves_data = True
    _keys: list[tuple[bool, tuple[int, int]]]  # under --check: for each item, whether it sends, and its key

    def __init__(self, comm_state: CommState, items: Sequence[Item]) -> None:
        self.comm_state = comm_state
        self.queues: dict[tuple[bool, int], collections.deque[Item]] = {}
        for item in items:
            self.queues.setdefault((item.sends, item.peer), collections.deque()).append(item)
        self._mailboxes = {key: comm_state.roster.mailbox(*self._route(*key)) for key in self.queues}
        self._items = items
        self._posted: dict[tuple[bool, int], int] = {}
        self.nbytes = sum(item.buffer.nbytes for item in items)
        self.type = TaskType.BATCH_SEND_RECV
        if len(items) == 1:
            sends, _, peer, _ = items[0]
            self.type = TaskType.SEND if sends else TaskType.RECV
            self.ident = self._ident(sends, peer, of_sender=sends)
            self.name = comm_state.rank_context.strings.intern(
                f"{'to' if sends else 'from'} rank {comm_state.job_rank(peer)}"
            )

    def _route(self, sends: bool, peer: int) -> Route:
        return (self.comm_state.index, peer) if sends else (peer, self.comm_state.index)

    def _ident(self, sends: bool, peer: int, *, of_sender: bool) -> int:
        return roster.ident_of(self.comm_state.roster.uid, self._route(sends, peer), of_sender)

    def run(self, executor: StreamExecutor) -> None:
        comm_state = self.comm_state
        try:
            while self.queues:
                wait = _Counterpart(self, comm_state, executor.id)
                comm_state.rank_context.block(wait)
                for key in wait.matched:
                    self._copy(self._mailboxes[key], self._route(*key))
        except EmuError as error:
            comm_state.break_down(error)
            raise

    def discard(self) -> None:
        self.comm_state.abandon()

    def before(self, sync_trace: SyncTrace) -> None:
        self._note_accesses(sync_trace)
        self._keys = []
        for (sends, peer), queue in self.queues.items():
            first = _side(self._mailboxes[sends, peer], sends)[_POSTED]
            route = self._ident(sends, peer, of_sender=True)
            self._keys += [(sends, (route, first + index)) for index in range(len(queue))]
        for key in (key for sends, key in self._keys if sends):
            sync_trace.release(key, ONCE)

    def after(self, sync_trace: SyncTrace) -> None:
        for key in (key for sends, key in self._keys if not sends):
            sync_trace.acquire(key, ONCE)
        self._note_accesses(sync_trace)

    def _note_accesses(self, sync_trace: SyncTrace) -> None:
        ranges = [item.buffer.trace_range(READ if item.sends else WRITE) for item in self._items]
        ranges += [
            MemoryRange(self.comm_state.ident, 0, 1 + 2 * peer + sends, 2 + 2 * peer + sends, WRITE)
            for sends, peer in self._mailboxes
        ]
        ranges.append(
            MemoryRange(self.comm_state.ident, 0, 0, 1, READ)
        )  # at odds with a collective, but not with other transfers
        sync_trace.access(self.site, self.type.name.lower(), ranges)

    def post(self, stream: int) -> list[tuple[bool, int]]:
        """With the lot locked: drop what is done, and post what is next. Returns those whose other side was there."""
        matched = []
        for key, queue in list(self.queues.items()):
            mailbox = self._mailboxes[key]
            if key in self._posted:
                if mailbox[_DONE] < self._posted[key]:
                    continue
                del self._posted[key]
                queue.popleft().buffer.region.check()
            if not queue:
                del self.queues[key]
                continue
            item = queue[0]
            item.buffer.region.check()
            ours, theirs = _side(mailbox, item.sends), _side(mailbox, not item.sends)
            number = self._posted[key] = ours[_POSTED] + 1
            ours[:] = array("Q", [number, *location_of(item.buffer), item.dtype, item.buffer.size, self.site, stream])
            if theirs[_POSTED] == number:
                matched.append(key)
        return matched

    def _copy(self, mailbox: memoryview, route: Route) -> None:
        comm_state = self.comm_state
        sides = [_side(mailbox, sends).tolist() for sends in (True, False)]
        shapes = [f"{side[_COUNT]} {DTYPES[side[_DTYPE]]}" for side in sides]
        if shapes[0] != shapes[1]:
            calls = zip(route, sides, ("sends", "receives"), shapes, strict=True)
            sites = [
                comm_state.site_of(index, side[_SITE], side[_STREAM], f"{verb} {shape}")
                for index, side, verb, shape in calls
            ]
            message = f"on communicator {comm_state.name!r}, " + ", but ".join(
                f"rank {each.rank} {each.what}" for each in sites
            )
            raise comm_state.refuse(mismatch_finding(message, sites, []), is_collective=False)
        source, target = (memory_at(comm_state, side[_LOCATION], np.dtype("u1")) for side in sides)
        target[...] = source
        sleepers = []
        with comm_state.rank_context.holding(comm_state.lot, self.site):
            mailbox[_DONE] += 1
            for index in set(route):
                comm_state.roster.row(index)[PROGRESS] += 1
                sleepers += comm_state.lot.unpark(TRANSFER_TAGS + index)
        wake(sleepers)


def _side(mailbox: memoryview, sends: bool) -> memoryview:
    return mailbox[1 + (not sends) * _SIDE_WORDS :][:_SIDE_WORDS]


class _Counterpart(CommWait):
    """Until the batch is done, or has something to copy."""

    kind = WaitKind.TRANSFER

    def __init__(self, batch: _Batch, comm_state: CommState, stream: int) -> None:
        super().__init__(comm_state, batch.site)
        self._batch, self._stream, self.tag = batch, stream, TRANSFER_TAGS + comm_state.index
        self.matched: list[tuple[bool, int]] = []

    def advance(self) -> list[Sleeper] | None:
        batch, comm_state = self._batch, self.comm_state
        self.matched = batch.post(self._stream)
        if batch.queues and comm_state.header[BROKEN_BY]:
            raise comm_state.broken()
        if self.matched or not batch.queues:
            return []
        peers = [sorted(peer for sends, peer in batch.queues if sends == side) for side in (True, False)]
        self.name = comm_state.rank_context.strings.intern(json.dumps(peers))
        sends, peer = next(iter(batch.queues))
        self.ident = batch._ident(sends, peer, of_sender=not sends) if len(batch.queues) == 1 else 0
        self.target = comm_state.row[PROGRESS] + 1
        return None

    def awaited(self) -> Iterable[int]:
        return {peer for _, peer in self._batch.queues}

    def describe(self) -> str:
        return f"the other side of a send or recv on communicator {self.comm_state.name!r}"
