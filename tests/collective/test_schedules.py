"""The schedules, run by a small interpreter with one-bit notifies in a random order. No processes."""

import collections
import random

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from oracle import OPERATIONS, UFUNCS, UNTOUCHED, cases
from support import FULL

from emu.collective import lowering, schedules
from emu.collective.calls import NO_ROOT, CollectiveCall, Vectors
from emu.collective.lowering import RECV, SEND, SPARE, CopyStep
from emu.topology.model import Topology


def call_of(case, rank):
    zeros, rooted = [0] * case.size, case.operation in ("reduce", "broadcast", "scatter")
    sent, wanted = case.matrix[rank], case.matrix[:, rank]
    vectors = {
        "all_gather_v": Vectors(zeros, zeros, case.counts, case.displs),
        "reduce_scatter_v": Vectors(case.counts, case.displs, zeros, zeros),
        "all_to_all_v": Vectors(sent, np.cumsum(sent) - sent, wanted, np.cumsum(wanted) - wanted),
    }.get(case.operation)
    return CollectiveCall(case.operation, 0, 0, case.root if rooted else NO_ROOT, 0, case.count, vectors=vectors)


def interpret(case, programs, capacity, servers):
    """Returns each rank's recv buffer. Fails on a deadlock, a record on a set notify, or a record left over."""
    memory, lanes, set_bits = {}, collections.defaultdict(collections.deque), set()
    for rank, program in enumerate(programs):
        memory[rank, SEND] = case.input(rank)
        memory[rank, RECV] = np.full(case.lengths(rank)[1], UNTOUCHED).astype(case.dtype)
        if case.operation == "broadcast" and rank == case.root:
            memory[rank, RECV] = memory[rank, SEND]
        memory[rank, SPARE], memory[rank] = np.zeros(capacity, case.dtype), np.zeros(capacity, case.dtype)
        for instruction in program:
            lanes[rank, instruction.lane].append(instruction)

    def bit(rank, signal):
        if signal.kind in ("fork", "join"):
            return rank, signal.kind, signal.peer
        return (
            (rank, signal.kind, signal.peer, signal.lane)
            if signal.waits
            else (signal.peer, signal.kind, rank, signal.lane)
        )

    def can_run(rank, each):
        return isinstance(each, CopyStep) or not each.waits or bit(rank, each) in set_bits

    rng = random.Random(case.seed)
    while lanes:
        key = rng.choice([key for key, queue in lanes.items() if can_run(key[0], queue[0])])
        rank = key[0]
        while lanes[key] and can_run(rank, each := lanes[key][0]):  # as far ahead as it can get
            lanes[key].popleft()
            if isinstance(each, CopyStep):
                target, source = (
                    memory[place if place >= 0 else (rank, place)][at : at + each.count_]
                    for place, at in (each[:2], each[2:4])
                )
                assert len(target) == len(source) == each.count_
                assert each.rdma == (each.source >= 0 and servers[each.source] != servers[rank]) and not (
                    each.rdma and each.reduce
                )
                target[:] = UFUNCS[case.op](target, source) if each.reduce else source
            else:
                assert each.waits or bit(rank, each) not in set_bits
                set_bits ^= {bit(rank, each)}
        if not lanes[key]:
            del lanes[key]
    assert not set_bits
    return [memory[rank, RECV] for rank in range(case.size)]


@settings(max_examples=300 if FULL else 100)
@given(st.data())
def test_every_schedule_gives_numpys_result(data):
    size = data.draw(st.sampled_from([2, 3, 4, 5, 6, 7, 8, 8, 12, 16, 18]))
    servers = data.draw(st.integers(1, min(size, 6)))
    soc = data.draw(st.sampled_from(["910", "910B", "910_93", "950"]))
    topology = Topology.even(size, servers, data.draw(st.integers(1, servers)), soc)
    levels = schedules.levels_of(topology, data.draw(st.tuples(*[st.sampled_from(["NA", *schedules.FAMILIES])] * 3)))
    case = data.draw(cases(size, OPERATIONS[:-1]))
    capacity, homes = (
        data.draw(st.sampled_from([2 * size + 1, 50 * size])),
        [placement.server for placement in topology.placements],
    )
    calls, family = [call_of(case, rank) for rank in range(size)], case.operation.removesuffix("_v")
    if family == "all_to_all":
        programs = [lowering.pairwise(call, rank, homes, capacity) for rank, call in enumerate(calls)]
    else:
        schedule = schedules.schedule_for(family, levels, soc, size, calls[0].root)
        programs = [lowering.lower(call, rank, homes, schedule, capacity) for rank, call in enumerate(calls)]
    for rank, result in enumerate(interpret(case, programs, capacity, homes)):
        assert result.tobytes() == case.expected(rank).tobytes()


@pytest.mark.parametrize(
    ("family", "steps"), [("ring", 11), ("multi-ring", 11), ("mesh", 1), ("H-D_R", 5), ("NHR", 4), ("NB", 4)]
)
def test_each_family_has_its_number_of_steps(family, steps):
    assert len(schedules.FAMILIES[family](12)) == steps


@pytest.mark.parametrize(
    ("topology", "families"),
    [
        (Topology.even(16, 2), ["mesh", "H-D_R"]),
        (Topology.even(24, 3), ["mesh", "ring"]),
        (Topology.even(24, 6, 3, "910_93"), ["multi-ring", "NHR", "ring"]),
        (Topology.even(8, soc="910"), ["multi-ring"]),
        (Topology.even(7, 2), ["ring"]),
    ],
)
def test_the_hardwares_choices(topology, families):
    assert [level.family for level in schedules.levels_of(topology, ["NA"] * 3)] == families
