"""One rank of ``emu bench``."""

from __future__ import annotations

import functools
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from emu.collective.communicator import Communicator, world
from emu.collective.rules import OPS, UFUNCS, check_types
from emu.errors import EmuError
from emu.memory.buffer import Buffer
from emu.memory.dtypes import as_dtype
from emu.memory.reduce import Array
from emu.runtime import api

_PERIOD = 61  # of the test data; a prime, so that a block in the wrong place shows


class Plan(NamedTuple):
    """The command's options, under hccl_test's names."""

    operation: str
    minbytes: int
    maxbytes: int
    stepbytes: int | None
    stepfactor: float
    datatype: str
    op: str
    root: int
    iters: int
    warmup_iters: int
    check: int

    def sizes(self) -> Iterator[int]:
        size = self.minbytes
        while size <= self.maxbytes:
            yield size
            size = size + self.stepbytes if self.stepbytes else math.ceil(size * self.stepfactor)


class _Measurement(NamedTuple):
    nbytes: int  # of the larger buffer
    seconds: float  # for one call, on the slowest rank
    is_correct: bool  # on every rank


def main(plan_json: str) -> int:
    plan = Plan(**json.loads(plan_json))
    comm = world()
    try:
        dtype = _check_plan(plan, comm.size)
    except EmuError as error:
        if comm.rank != 0:
            return 0  # one message and one failure are enough
        print(f"emu bench: {error}", file=sys.stderr)
        return 2

    def say(line: str) -> None:
        if comm.rank == 0:
            print(line)

    say(
        f"{plan.operation} of {dtype} on {comm.size} ranks; the figures are this machine's, and say nothing of hardware"
    )
    say(f"{'size (B)':>12} {'time (us)':>12} {'alg (GB/s)':>11} {'bus (GB/s)':>11}  check")
    status = 0
    for size in plan.sizes():
        nbytes, seconds, is_correct = _measure(comm, plan, dtype, size)
        speed = nbytes / seconds / 1e9
        bus_speed = speed * _bus_factor(plan.operation, comm.size)
        result = "success" if is_correct else "FAILED"
        say(f"{nbytes:>12} {seconds * 1e6:>12.1f} {speed:>11.4f} {bus_speed:>11.4f}  {result if plan.check else '-'}")
        if not is_correct:
            status = 1
    return status


def _check_plan(plan: Plan, ranks: int) -> np.dtype[Any]:
    """Returns the type of the elements."""
    dtype = as_dtype(plan.datatype.replace("bfp16", "bf16"))
    soc = api.current().rank_context.job.topology.soc
    check_types(soc, plan.operation, dtype, plan.op if "reduce" in plan.operation else None)
    if plan.root >= ranks:
        raise EmuError(f"-r {plan.root}: there are ranks 0 to {ranks - 1}")
    return dtype


def _bus_factor(operation: str, ranks: int) -> float:
    """As in NCCL's tests: the share of the data that crosses each rank's links."""
    others = (ranks - 1) / ranks
    return {"all_reduce": 2 * others, "reduce": 1, "broadcast": 1}.get(operation, others)


def _measure(comm: Communicator, plan: Plan, dtype: np.dtype[Any], nbytes: int) -> _Measurement:
    device = api.device()
    data = _TestData(plan, dtype, comm.size, nbytes)
    send = device.array(data.input(comm.rank))
    if plan.operation == "broadcast":
        recv = send
    else:
        recv = device.zeros(data.block if "scatter" in plan.operation else data.total, dtype)
    call = _bind(comm, plan, send, recv)
    _seconds_for(call, plan.warmup_iters)
    seconds = _seconds_for(call, plan.iters) / plan.iters
    is_correct = not plan.check or np.array_equal(recv.numpy(), data.expected_output(comm.rank))
    all_seconds, all_correct = zip(*api.exchange((seconds, is_correct)), strict=True)
    return _Measurement(data.total * dtype.itemsize, max(all_seconds), all(all_correct))


def _bind(comm: Communicator, plan: Plan, send: Buffer, recv: Buffer) -> Callable[[], object]:
    """The collective, with its arguments."""
    buffers = [send] if plan.operation == "broadcast" else [send, recv]
    keywords: dict[str, object] = {}
    if "reduce" in plan.operation:
        keywords["op"] = plan.op
    if plan.operation in ("reduce", "broadcast", "scatter"):
        keywords["root"] = plan.root
    return functools.partial(getattr(comm, plan.operation), *buffers, **keywords)


def _seconds_for(call: Callable[[], object], count: int) -> float:
    device = api.device()
    api.barrier()
    started = time.perf_counter()
    for _ in range(count):
        call()
    device.synchronize()
    return time.perf_counter() - started


class _TestData:
    """Every rank's input for one size, and the output that NumPy makes of it."""

    def __init__(self, plan: Plan, dtype: np.dtype[Any], ranks: int, nbytes: int) -> None:
        self._plan = plan
        self._dtype = dtype
        self._ranks = range(ranks)
        blocks = 1 if plan.operation in ("all_reduce", "reduce", "broadcast") else ranks
        self.block = max(1, nbytes // dtype.itemsize // blocks)  # elements
        self.total = self.block * blocks

    def input(self, rank: int) -> Array:
        return self._values(rank, 0, self.block if self._plan.operation == "all_gather" else self.total)

    def expected_output(self, rank: int) -> Array:
        root = self._plan.root
        own_start = rank * self.block
        match self._plan.operation:
            case "reduce" if rank != root:
                return np.zeros(self.total, self._dtype)
            case "all_reduce" | "reduce":
                return self._reduced(0, self.total)
            case "broadcast":
                return self._values(root, 0, self.total)
            case "all_gather":
                return np.concatenate([self._values(peer, 0, self.block) for peer in self._ranks])
            case "reduce_scatter":
                return self._reduced(own_start, self.block)
            case "scatter":
                return self._values(root, own_start, self.block)
            case _:  # all_to_all
                return np.concatenate([self._values(peer, own_start, self.block) for peer in self._ranks])

    def _values(self, rank: int, start: int, count: int) -> Array:
        """Part of a rank's input. Most values are neutral, so sums and products are exact in any type and order."""
        neutral = 1 if self._plan.op == "prod" else 0
        period = np.full(_PERIOD, neutral, self._dtype)
        if rank < _PERIOD:
            period[rank] = 2 + rank % 2
        return np.resize(np.roll(period, -start), count)

    def _reduced(self, start: int, count: int) -> Array:
        ufunc = UFUNCS[OPS.index(self._plan.op)]
        return functools.reduce(ufunc, (self._values(rank, start, count) for rank in self._ranks))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
