"""The hardware's schedules, as pure functions.

The data is cut into a block per member. Every family is written once, as a reduce-scatter after which member r has
block r. An all-gather is the same backwards, and the rooted operations are those two less what the root can do without.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from emu.topology.model import Topology


class BlockTransfer(NamedTuple):
    source: int
    target: int
    blocks: tuple[int, ...]
    reduce: bool = True  # or else copy
    lane: int = 0  # in a multi-ring, each ring carries its own part of every block, on its own stream
    lanes: int = 1


Step = list[BlockTransfer]  # these happen at once
Schedule = list[Step]

_RING_ORDERS = {
    ("910", 8): ["01265473", "03745621", "02315764", "04675132"],
    ("910_93", 8): ["01324576", "06754231"],
}


def ring(size: int, order: Sequence[int] | None = None, lane: int = 0, lanes: int = 1) -> Schedule:
    order = order or range(size)
    return [
        [
            BlockTransfer(order[at], order[(at + 1) % size], (order[(at - step - 1) % size],), True, lane, lanes)
            for at in range(size)
        ]
        for step in range(size - 1)
    ]


def multi_ring(size: int, soc: str = "") -> Schedule:
    orders = [list(map(int, text)) for text in _RING_ORDERS.get((soc, size), ())]
    if not orders:
        orders = [list(range(size)), [0, *range(size - 1, 0, -1)]]  # one ring each way
    # Lane 0 is the user's stream, which has the last ring.
    rings = [ring(size, order, lane, len(orders)) for lane, order in enumerate(reversed(orders))]
    return [[transfer for step in steps for transfer in step] for steps in zip(*rings, strict=True)]


def mesh(size: int) -> Schedule:
    return [
        [
            BlockTransfer(source, target, (target,))
            for target in range(size)
            for source in range(size)
            if source != target
        ]
    ]


def halving_doubling(size: int) -> Schedule:
    """With a size that is no power of two, the first members pair up, and one of each pair stands for both."""
    power = 1 << size.bit_length() - 1
    extra = size - power
    owned = [(2 * at, 2 * at + 1) if at < extra else (at + extra,) for at in range(power)]
    steps = [[BlockTransfer(2 * at + 1, 2 * at, tuple(range(size))) for at in range(extra)]]
    for distance in (power >> shift for shift in range(1, power.bit_length())):
        step = []
        for at in range(power):
            partner = at ^ distance
            start = partner // distance * distance  # of the half that the partner keeps
            step.append(BlockTransfer(owned[at][0], owned[partner][0], sum(owned[start : start + distance], ())))
        steps.append(step)
    return [*steps, [BlockTransfer(2 * at, 2 * at + 1, (2 * at + 1,), reduce=False) for at in range(extra)]]


def nhr(size: int, direction: int = -1) -> Schedule:
    """The non-uniform hierarchical ring; with ``direction`` 1, its mirror image NB."""
    steps = []
    for distance in (1 << shift for shift in range((size - 1).bit_length())):
        count = (size - 1 + distance) // (2 * distance)
        step = []
        for source in range(size):
            target = (source + direction * distance) % size
            blocks = tuple((target + direction * j * 2 * distance) % size for j in range(count))
            step.append(BlockTransfer(source, target, blocks))
        steps.append(step)
    return steps


FAMILIES: dict[str, Callable[[int], Schedule]] = {
    "ring": ring,
    "multi-ring": multi_ring,
    "mesh": mesh,
    "H-D_R": halving_doubling,
    "NHR": nhr,
    "NB": functools.partial(nhr, direction=1),
}


class Level(NamedTuple):
    family: str
    size: int
    position: tuple[int, ...]  # each member's index in its group of this level


def levels_of(topology: Topology, requested: Sequence[str]) -> tuple[Level, ...]:
    """Within a server, across servers and across pods. What is uneven is flattened into the level above."""
    placements = topology.placements
    servers = _ordinals([placement.server for placement in placements])
    pods = _ordinals([placement.pod for placement in placements])
    devices = _positions(servers)
    if len(set(collections.Counter(servers).values())) > 1:
        positions = [(0,) * len(placements), tuple(range(len(placements)))]
        requested = ["NA", "ring" if requested[1] == "NA" else requested[1]]
    elif len(set(collections.Counter(pods).values())) > 1:
        positions = [devices, servers]
    else:
        in_pod = _positions(dict(zip(servers, pods, strict=True)).values())
        positions = [devices, tuple(in_pod[server] for server in servers), pods]
    sizes = [max(position) + 1 for position in positions]
    return tuple(
        Level(_hardwares_choice(topology, level, size) if name == "NA" else name, size, position)
        for level, (name, size, position) in enumerate(zip(requested, sizes, positions, strict=False))
        if size > 1
    )


def _positions(groups: Iterable[int]) -> tuple[int, ...]:
    """For each item, how many before it are of its group."""
    counters: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
    return tuple(next(counters[group]) for group in groups)


def _ordinals(values: Sequence[int]) -> tuple[int, ...]:
    """Renumbered from 0, in order of appearance."""
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return tuple(numbers[value] for value in values)


def _hardwares_choice(topology: Topology, level: int, size: int) -> str:
    soc = topology.soc
    if level == 0:
        if topology.has_double_ring() or (soc, size) == ("910", 8):
            return "multi-ring"
        return "mesh" if soc in ("910B", "950") or (soc, size) == ("910", 4) else "ring"
    if soc == "950":
        return "NHR"
    if size >= 8 or size.bit_count() == 1:
        return "NHR" if soc == "910_93" and level == 1 else "H-D_R"
    return "ring"


def reduce_scatter(levels: Sequence[Level], soc: str) -> Iterator[Step]:
    """Level after level. A member is left with the blocks of those that share its positions in the levels so far."""
    addresses = list(zip(*(level.position for level in levels), strict=True))  # each member's position in every level
    member_at = {address: member for member, address in enumerate(addresses)}
    for depth, level in enumerate(levels):
        blocks = collections.defaultdict(list)
        for member, address in enumerate(addresses):
            blocks[address[: depth + 1]].append(member)
        groups = dict.fromkeys((address[:depth], address[depth + 1 :]) for address in addresses)
        steps = multi_ring(level.size, soc) if level.family == "multi-ring" else FAMILIES[level.family](level.size)
        for step in steps:
            yield [
                each._replace(
                    source=member_at[(*before, each.source, *after)],
                    target=member_at[(*before, each.target, *after)],
                    blocks=tuple(sorted(block for slot in each.blocks for block in blocks[(*before, slot)])),
                )
                for before, after in groups
                for each in step
            ]


def backwards(schedule: Sequence[Step]) -> Schedule:
    return [
        [each._replace(source=each.target, target=each.source, reduce=False) for each in step]
        for step in reversed(schedule)
    ]


def towards(root: int, all_gather: Schedule, size: int) -> Schedule:
    """A gather: only the transfers of an all-gather by which each block first reaches ``root``."""
    lanes = max((each.lanes for step in all_gather for each in step), default=1)

    def parts(each: BlockTransfer) -> range:
        return range(each.lane * lanes // each.lanes, (each.lane + 1) * lanes // each.lanes)

    needs = {(root, block, part) for block in range(size) if block != root for part in range(lanes)}
    kept = []
    for step in reversed(all_gather):
        wanted = [
            (each, [block for block in each.blocks if any((each.target, block, part) in needs for part in parts(each))])
            for each in step
        ]
        kept.append([each._replace(blocks=tuple(blocks)) for each, blocks in wanted if blocks])
        for each in kept[-1]:
            needs -= {(each.target, block, part) for block in each.blocks for part in parts(each)}
            needs |= {
                (each.source, block, part) for block in each.blocks if block != each.source for part in parts(each)
            }
    return kept[::-1]


@functools.lru_cache(maxsize=32)
def schedule_for(operation: str, levels: tuple[Level, ...], soc: str, size: int, root: int) -> Schedule:
    if operation in ("reduce_scatter", "all_gather"):  # these cross servers while the data is small
        steps = list(reduce_scatter(levels[::-1], soc))
        return steps if operation == "reduce_scatter" else backwards(steps)
    steps = list(reduce_scatter(levels, soc))
    if operation == "all_reduce" or root < 0:  # without a root: every link that any root would use
        return steps + backwards(steps)
    gather = towards(root, backwards(steps), size)
    if operation == "reduce":
        return steps + gather
    if operation == "scatter":
        return backwards(gather)
    return backwards(gather) + backwards(steps)  # a broadcast is a scatter and an all-gather
