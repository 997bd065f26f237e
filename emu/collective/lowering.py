"""From a schedule to one member's instructions, in pieces that fit the communicator's buffer. Pure.

A transfer is a pull: the source signals "ready", the target reads the source's buffer and signals "done". So a member
reduces in a fixed order, only it writes its buffer, and no notify is recorded again before it has been consumed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from emu.collective.calls import CollectiveCall, Vectors
from emu.collective.schedules import Schedule, Step

# The areas that a copy can name, besides a member's buffer, which it names by the member's number.
SEND, RECV, SPARE = -1, -2, -3


class CopyStep(NamedTuple):
    """From one area to another. Offsets and the count are in elements."""

    target: int
    target_at: int
    source: int
    source_at: int
    count_: int
    reduce: bool = False
    lane: int = 0
    rdma: bool = False


class SignalStep(NamedTuple):
    waits: bool  # or else records
    kind: str  # "ready" or "done", with a peer; "fork" or "join", between the user's stream and that of ring ``peer``
    peer: int
    lane: int = 0


Instruction = CopyStep | SignalStep


def _record(kind: str, peer: int, lane: int = 0) -> SignalStep:
    return SignalStep(False, kind, peer, lane)


def _wait(kind: str, peer: int, lane: int = 0) -> SignalStep:
    return SignalStep(True, kind, peer, lane)


class _Blocks(NamedTuple):
    """How a call's data is cut up, for one member."""

    counts: Sequence[int]  # each block's length
    inputs: dict[int, int]  # where each block that the member gives is in its send buffer
    outputs: dict[int, int]  # and each that it gets, in its receive buffer


def lower(
    call: CollectiveCall, me: int, servers: Sequence[int], schedule: Schedule, capacity: int
) -> Iterator[Instruction]:
    """``servers`` has each member's server, and ``capacity`` is the elements that a buffer holds."""
    size = len(servers)
    counts, inputs, outputs = _blocks(call, me, size)
    own = [[each for each in step if me in (each.source, each.target)] for step in schedule]
    most = max(counts) if sum(counts) <= capacity else capacity // size
    for done in range(0, max(counts), max(1, most)):
        sizes = [min(most, max(0, count - done)) for count in counts]
        starts = [0, *itertools.accumulate(sizes)]
        yield from _merged(CopyStep(me, starts[block], SEND, at + done, sizes[block]) for block, at in inputs.items())
        for lanes, steps in itertools.groupby(filter(None, own), lambda step: step[0].lanes):
            for lane in range(1, lanes):
                yield _record("fork", lane)
                yield _wait("fork", lane, lane)
            for step in steps:
                yield from _step(step, me, servers, starts)
            yield from (_record("join", lane, lane) for lane in range(1, lanes))
            yield from (_wait("join", lane) for lane in range(1, lanes))
        yield from _merged(CopyStep(RECV, at + done, me, starts[block], sizes[block]) for block, at in outputs.items())


def _blocks(call: CollectiveCall, me: int, size: int) -> _Blocks:
    own = {me: 0}
    if vectors := call.vectors:
        if call.operation == "all_gather_v":
            return _Blocks(vectors.recv_counts, own, dict(enumerate(vectors.recv_displs)))
        return _Blocks(vectors.send_counts, dict(enumerate(vectors.send_displs)), own)
    total = call.count_ if call.operation in ("all_reduce", "reduce", "broadcast") else call.count_ * size
    edges = [total * block // size for block in range(size + 1)]
    whole = dict(enumerate(edges[:-1]))
    is_root = me == call.root
    inputs, outputs = {
        "all_reduce": (whole, whole),
        "reduce": (whole, whole if is_root else {}),
        "broadcast": (whole, {}) if is_root else ({}, whole),
        "all_gather": (own, whole),
        "reduce_scatter": (whole, own),
        "scatter": (whole if is_root else {}, own),
    }[call.operation]
    return _Blocks([end - start for start, end in itertools.pairwise(edges)], inputs, outputs)


def _step(step: Step, me: int, servers: Sequence[int], starts: Sequence[int]) -> Iterator[Instruction]:
    sends = [each for each in step if each.source == me]
    yield from (_record("ready", each.target, each.lane) for each in sends)
    for each in step:
        if each.target != me:
            continue
        yield _wait("ready", each.source, each.lane)
        is_rdma = servers[each.source] != servers[me]
        pulls = []
        for block in each.blocks:
            length = starts[block + 1] - starts[block]
            start, end = (starts[block] + length * lane // each.lanes for lane in (each.lane, each.lane + 1))
            pulls.append(CopyStep(me, start, each.source, start, end - start, each.reduce, each.lane, is_rdma))
        for pull in _merged(pulls):
            if pull.rdma and pull.reduce:  # RDMA cannot reduce
                yield pull._replace(target=SPARE, reduce=False)
                yield pull._replace(source=SPARE, rdma=False)
            else:
                yield pull
        yield _record("done", each.source, each.lane)
    yield from (_wait("done", each.target, each.lane) for each in sends)


def _merged(copies: Iterable[CopyStep]) -> list[CopyStep]:
    """Without the empty ones, and with neighbours as one."""
    merged: list[CopyStep] = []
    for copy in copies:
        last = merged[-1] if merged else None
        if last and (last.target_at + last.count_, last.source_at + last.count_) == (copy.target_at, copy.source_at):
            merged[-1] = last._replace(count_=last.count_ + copy.count_)
        elif copy.count_:
            merged.append(copy)
    return merged


def pairwise(call: CollectiveCall, me: int, servers: Sequence[int], capacity: int) -> Iterator[Instruction]:
    """All-to-all: in step k, send to the member k ahead and receive from the one k behind."""
    size = len(servers)
    counts = [call.count_] * size
    displs = [call.count_ * each for each in range(size)]
    sent, sent_at, wanted, wanted_at = call.vectors or Vectors(counts, displs, counts, displs)
    yield from _merged([CopyStep(RECV, wanted_at[me], SEND, sent_at[me], sent[me])])
    for distance in range(1, size):
        target = (me + distance) % size
        source = (me - distance) % size
        for done in range(0, max(sent[target], wanted[source]), capacity):
            going = min(capacity, sent[target] - done)
            coming = min(capacity, wanted[source] - done)
            if going > 0:
                yield CopyStep(me, 0, SEND, sent_at[target] + done, going)
                yield _record("ready", target)
            if coming > 0:
                yield _wait("ready", source)
                yield CopyStep(RECV, wanted_at[source] + done, source, 0, coming, rdma=servers[source] != servers[me])
                yield _record("done", source)
            if going > 0:
                yield _wait("done", target)
