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

# Places other than a member's buffer, which is named by that member's number.
SEND, RECV, SPARE = -1, -2, -3


class CopyStep(NamedTuple):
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


def lower(
    call: CollectiveCall, me: int, servers: Sequence[int], schedule: Schedule, capacity: int
) -> Iterator[Instruction]:
    """``servers`` has each member's, and ``capacity`` is the elements that a buffer holds."""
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
                yield from (SignalStep(False, "fork", lane), SignalStep(True, "fork", lane, lane))
            for step in steps:
                yield from _step(step, me, servers, starts)
            yield from (SignalStep(False, "join", lane, lane) for lane in range(1, lanes))
            yield from (SignalStep(True, "join", lane) for lane in range(1, lanes))
        yield from _merged(CopyStep(RECV, at + done, me, starts[block], sizes[block]) for block, at in outputs.items())


def _blocks(call: CollectiveCall, me: int, size: int) -> tuple[Sequence[int], dict[int, int], dict[int, int]]:
    """Each block's length; and where those that this member gives, and those that it gets, are in its own buffers."""
    operation, count, is_root = call.operation, call.count_, me == call.root
    if vectors := call.vectors:
        if operation == "all_gather_v":
            return vectors.recv_counts, {me: 0}, dict(enumerate(vectors.recv_displs))
        return vectors.send_counts, dict(enumerate(vectors.send_displs)), {me: 0}
    total = count if operation in ("all_reduce", "reduce", "broadcast") else count * size
    edges = [total * block // size for block in range(size + 1)]
    whole, own = dict(enumerate(edges[:-1])), {me: 0}
    inputs, outputs = {
        "all_reduce": (whole, whole),
        "reduce": (whole, whole if is_root else {}),
        "broadcast": (whole, {}) if is_root else ({}, whole),
        "all_gather": (own, whole),
        "reduce_scatter": (whole, own),
        "scatter": (whole if is_root else {}, own),
    }[operation]
    return [end - start for start, end in itertools.pairwise(edges)], inputs, outputs


def _step(step: Step, me: int, servers: Sequence[int], starts: Sequence[int]) -> Iterator[Instruction]:
    sends = [each for each in step if each.source == me]
    yield from (SignalStep(False, "ready", each.target, each.lane) for each in sends)
    for each in step:
        if each.target != me:
            continue
        yield SignalStep(True, "ready", each.source, each.lane)
        pulls = []
        for block in each.blocks:
            length = starts[block + 1] - starts[block]
            start, end = (starts[block] + length * lane // each.lanes for lane in (each.lane, each.lane + 1))
            pulls.append(
                CopyStep(
                    me,
                    start,
                    each.source,
                    start,
                    end - start,
                    each.reduce,
                    each.lane,
                    servers[each.source] != servers[me],
                )
            )
        for pull in _merged(pulls):
            if pull.rdma and pull.reduce:  # RDMA cannot reduce
                yield from (pull._replace(target=SPARE, reduce=False), pull._replace(source=SPARE, rdma=False))
            else:
                yield pull
        yield SignalStep(False, "done", each.source, each.lane)
    yield from (SignalStep(True, "done", each.target, each.lane) for each in sends)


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
    counts, displs = [call.count_] * size, [call.count_ * each for each in range(size)]
    sent, sent_at, wanted, wanted_at = call.vectors or Vectors(counts, displs, counts, displs)
    yield from _merged([CopyStep(RECV, wanted_at[me], SEND, sent_at[me], sent[me])])
    for distance in range(1, size):
        target, source = (me + distance) % size, (me - distance) % size
        for done in range(0, max(sent[target], wanted[source]), capacity):
            going, coming = min(capacity, sent[target] - done), min(capacity, wanted[source] - done)
            if going > 0:
                yield from (CopyStep(me, 0, SEND, sent_at[target] + done, going), SignalStep(False, "ready", target))
            if coming > 0:
                yield SignalStep(True, "ready", source)
                yield CopyStep(RECV, wanted_at[source] + done, source, 0, coming, rdma=servers[source] != servers[me])
                yield SignalStep(False, "done", source)
            if going > 0:
                yield SignalStep(True, "done", target)
