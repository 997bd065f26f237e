"""The default algorithm, built for one machine: members move data straight between their peers' own buffers.

Reductions go in rank order, whoever does the work, so the result is the same for every size of share and in every run.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from emu.collective import halves
from emu.collective.calls import CollectiveCall
from emu.memory.reduce import Array

BLOCK_BYTES = 512 << 10  # a block of the result stays in the cache while every source is added to it
# Waking a member must cost less than it saves. More members than cores only even out the load, which saves less.
_BYTES_PER_CORE = 1 << 20
_BYTES_PER_SHARER = 16 << 20
_CORES = os.cpu_count() or 1  # unlike the affinity, the same in every member
# Each sharer maps every member's memory. Past this size only a few work, so that mappings grow linearly. Nor does the
# last to arrive do little work for more than a few, since that is another member each time.
_ALL_WORK_UP_TO = 64
_FEW_SHARERS = 16

Span = tuple[int, int]  # a member, and an offset in elements


class Move(NamedTuple):
    """Reduce ``sources``, in members' send buffers, into each of ``targets``, in their receive buffers."""

    targets: Sequence[Span]
    sources: Sequence[Span]
    count_: int


def sharers_for(calls: Sequence[CollectiveCall]) -> int:
    """How many members share the work; 0 if the last to arrive should do it all."""
    size = len(calls)
    nbytes = sum(call.send.nbytes + call.recv.nbytes for call in calls)
    wanted = max(min(nbytes // _BYTES_PER_CORE, _CORES), nbytes // _BYTES_PER_SHARER)
    if calls[0].operation == "barrier" or (wanted <= 1 and size <= _FEW_SHARERS):
        return 0
    return max(1, min(wanted, size if size <= _ALL_WORK_UP_TO else _FEW_SHARERS))


def moves(calls: Sequence[CollectiveCall], sharer: int, sharers: int) -> Iterator[Move]:
    """One sharer's part. No two shares touch the same output, or the input that an in-place output replaces."""
    operation = calls[0].operation
    count = calls[0].count_
    root = calls[0].root
    everyone = range(len(calls))
    if operation in ("all_reduce", "reduce", "broadcast"):
        start = count * sharer // sharers
        end = count * (sharer + 1) // sharers
        targets = [root] if operation == "reduce" else [each for each in everyone if each != root]
        sources = [root] if operation == "broadcast" else everyone
        yield Move([(each, start) for each in targets], [(each, start) for each in sources], end - start)
        return
    vectors = [call.vectors for call in calls if call.vectors]
    for me in everyone[sharer::sharers]:
        if operation == "all_gather":
            yield Move([(each, me * count) for each in everyone], [(me, 0)], count)
        elif operation == "all_gather_v":
            yield Move(
                [(each, vectors[each].recv_displs[me]) for each in everyone], [(me, 0)], vectors[me].recv_counts[me]
            )
        elif operation == "reduce_scatter":
            yield Move([(me, 0)], [(each, me * count) for each in everyone], count)
        elif operation == "reduce_scatter_v":
            yield Move(
                [(me, 0)], [(each, vectors[each].send_displs[me]) for each in everyone], vectors[me].send_counts[me]
            )
        elif operation == "scatter":
            yield Move([(me, 0)], [(root, me * count)], count)
        elif operation == "all_to_all":
            yield from (Move([(me, each * count)], [(each, me * count)], count) for each in everyone)
        elif vectors:
            mine = vectors[me]
            for each in everyone:
                yield Move(
                    [(me, mine.recv_displs[each])], [(each, vectors[each].send_displs[me])], mine.recv_counts[each]
                )


class _Piece(NamedTuple):
    """One block of a move."""

    result: Array
    sources: list[Array]  # reduced into the result; none if the result is itself the only source
    copies: list[Array]  # of the result


class MovePlan:
    """Moves that are bound to memory and cut into blocks, ready to be run any number of times."""

    def __init__(
        self, moves: Iterator[Move], send: Callable[[int], Array], recv: Callable[[int], Array], ufunc: np.ufunc | None
    ) -> None:
        self._ufunc = ufunc
        self._half_sum: halves.HalfSum | None = None
        self._blocks: list[_Piece] = []
        for move in moves:
            if move.count_ and move.targets:
                targets = [recv(each)[at : at + move.count_] for each, at in move.targets]
                self._add(targets, [send(each)[at : at + move.count_] for each, at in move.sources])

    def _add(self, targets: list[Array], sources: list[Array]) -> None:
        size = sources[0].size
        step = size if len(targets) + len(sources) == 2 else BLOCK_BYTES // sources[0].itemsize
        if self._ufunc is np.add and halves.pays(sources[0].dtype, size, len(sources)):
            step = halves.BLOCK
            self._half_sum = self._half_sum or halves.HalfSum(sources[0].dtype)
        # The first target can hold the running result, unless it is in place of a source that is read later.
        clashes = any(np.may_share_memory(targets[0], source) for source in sources[2:])
        scratch = np.empty(min(size, step), sources[0].dtype) if clashes else None
        for start in range(0, size, step):
            ins, outs = ([each[start : start + step] for each in arrays] for arrays in (sources, targets))
            if len(ins) == 1:
                result = ins.pop()
            elif scratch is None:
                result = outs.pop(0)
            else:
                result = scratch[: size - start]
            self._blocks.append(_Piece(result, ins, outs))

    def run(self) -> None:
        ufunc = self._ufunc
        half_sum = self._half_sum
        with np.errstate(all="ignore"):
            for result, sources, copies in self._blocks:
                if ufunc and sources and not (half_sum and half_sum(sources, result)):
                    ufunc(sources[0], sources[1], out=result)
                    for source in sources[2:]:
                        ufunc(result, source, out=result)
                for target in copies:
                    target[...] = result
