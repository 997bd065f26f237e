"""The checker against reachability by brute force, on generated executions."""

import itertools

import pytest
from hypothesis import given, settings, strategies as st

from emu.evidence.sync_trace import (
    ACCESS,
    ACQUIRE,
    JOIN,
    KEPT,
    MADE,
    OPTIONAL,
    READ,
    RECENT,
    RECORD,
    REDUCE,
    RELEASE,
    WAIT,
    WRITE,
)
from emu.sanitizer.checker import Checker

STEP = st.tuples(
    st.sampled_from(["access"] * 3 + ["record", "wait", "wait", "release", "acquire", "join"]),
    st.integers(0, 3),
    st.integers(0, 5),
    st.integers(1, 3),
    st.sampled_from([READ, READ, REDUCE, WRITE]),
)


@settings(max_examples=600)
@given(st.lists(STEP, min_size=4, max_size=40))
def test_the_checker_agrees_with_reachability(steps):
    events, past, last, accesses = [(0, MADE, -1, 0, "buffer", 7, "", 0, 0, 8)], {}, {}, {}
    pending, released = {0: [], 1: []}, {0: [], 1: []}
    for index, (kind, actor, number, length, mode) in enumerate(steps):
        causes, which = [last[actor]] if actor in last else [], number % 2
        if kind == "access":
            accesses[index] = (set(range(number, number + length)), mode)
            event = (ACCESS, actor, index, "", [(7, 0, number, number + length, mode)])
        elif kind == "record":
            pending[which].append(index)
            event = (RECORD, actor, index, which, "n")
        elif kind == "release":
            released[which].append(index)
            event = (RELEASE, actor, which, KEPT)
        elif kind == "wait" and pending[which]:
            causes.append(pending[which].pop(0))
            event = (WAIT, actor, which)
        elif kind == "acquire" and released[which]:
            causes += released[which]
            event = (ACQUIRE, actor, which, KEPT)
        elif kind == "join" and number in last:
            causes.append(last[number])
            event = (JOIN, actor, number)
        else:
            continue
        past[index], last[actor] = set(causes).union(*(past[cause] for cause in causes)), index
        events.append((index, *event))
    races = {
        (a, b)
        for a, b in itertools.combinations(accesses, 2)
        if a not in past[b]
        and accesses[a][0] & accesses[b][0]
        and (accesses[a][1] != accesses[b][1] or accesses[a][1] == WRITE)
    }
    checker = Checker().run((0, 0, event) for event in events)
    found = {(hazard.first.site, hazard.second.site) for hazard in checker.hazards.values() if hazard.kind == "race"}
    assert not checker.gave_up and found <= races
    # Later races can hide behind the first, which is always found.
    assert min((b for _, b in found), default=None) == min((b for _, b in races), default=None)


@pytest.mark.parametrize("lifetime", [RECENT, OPTIONAL], ids=["barrier", "declared"])
def test_order_survives_any_number_of_releases_in_between(lifetime):
    def check(*order):
        events = [
            (MADE, 0, 0, "buffer", 7, "", 0, 0, 8), (ACCESS, 0, 1, "", [(7, 0, 0, 8, WRITE)]), (RELEASE, 0, "met", lifetime),
            *((RELEASE, 1, number, RECENT) for number in range(120_000)),
            (RELEASE, 1, "met", lifetime), *order, (ACCESS, 1, 2, "", [(7, 0, 0, 8, READ)]),
        ]  # fmt: skip
        checker = Checker().run((at, 0, (at, *event)) for at, event in enumerate(events))
        return [hazard.kind for hazard in checker.hazards.values()], bool(checker.gave_up)

    assert check((ACQUIRE, 1, "met", lifetime)) == ([], False)
    assert check() == (["race"], False)
    assert check((ACQUIRE, 1, 0, RECENT)) == ([], True)
