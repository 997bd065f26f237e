"""One rank of ``emu bench``."""

from __future__ import annotations

import argparse
import functools
import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from emu.collective.communicator import Communicator, world
from emu.collective.rules import OPS, UFUNCS, check_types
from emu.errors import EmuError
from emu.memory.buffer import Buffer
from emu.memory.dtypes import as_dtype
from emu.memory.reduce import Array
from emu.runtime import api


def main(plan: str) -> int:
    options = argparse.Namespace(**json.loads(plan))
    comm, operation = world(), options.operation
    try:
        dtype = as_dtype(options.datatype.replace("bfp16", "bf16"))
        check_types(
            api.current().rank_context.job.topology.soc, operation, dtype, options.op if "reduce" in operation else None
        )
        if options.root >= comm.size:
            raise EmuError(f"-r {options.root}: there are ranks 0 to {comm.size - 1}")
    except EmuError as error:
        if comm.rank == 0:
            print(f"emu bench: {error}", file=sys.stderr)
        return 2 * (comm.rank == 0)
    say = print if comm.rank == 0 else lambda _: None
    say(f"{operation} of {dtype} on {comm.size} ranks; the figures are this machine's, and say nothing of hardware")
    say(f"{'size (B)':>12} {'time (us)':>12} {'alg (GB/s)':>11} {'bus (GB/s)':>11}  check")
    # As in NCCL's tests: the share of the data that crosses each rank's links.
    others = (comm.size - 1) / comm.size
    bus_factor = {"all_reduce": 2 * others, "reduce": 1, "broadcast": 1}.get(operation, others)
    size, failed = options.minbytes, False
    while size <= options.maxbytes:
        nbytes, seconds, correct = _measure(comm, options, dtype, size)
        speed, verdict = nbytes / seconds / 1e9, ("success" if correct else "FAILED") if options.check else "-"
        say(f"{nbytes:>12} {seconds * 1e6:>12.1f} {speed:>11.4f} {speed * bus_factor:>11.4f}  {verdict}")
        failed |= not correct
        size = size + options.stepbytes if options.stepbytes else math.ceil(size * options.stepfactor)
    return int(failed)


def _measure(
    comm: Communicator, options: argparse.Namespace, dtype: np.dtype[Any], nbytes: int
) -> tuple[int, float, bool]:
    device, operation, rank, size, root = api.device(), options.operation, comm.rank, comm.size, options.root
    blocks = 1 if operation in ("all_reduce", "reduce", "broadcast") else size
    block = max(1, nbytes // dtype.itemsize // blocks)
    total = block * blocks

    def values(of: int, start: int, count: int) -> Array:
        """Nearly all are neutral, so that sums and products are exact in every type and order."""
        period = np.where(np.arange(61) == of % 61, 2 + of % 2, options.op == "prod").astype(dtype)
        return np.resize(np.roll(period if of < 61 else np.full(61, options.op == "prod", dtype), -start), count)

    def reduced(start: int, count: int) -> Array:
        return functools.reduce(UFUNCS[OPS.index(options.op)], (values(each, start, count) for each in range(size)))

    send = device.array(values(rank, 0, block if operation == "all_gather" else total))
    recv: Buffer = send if operation == "broadcast" else device.zeros(block if "scatter" in operation else total, dtype)
    keywords = {"op": options.op} if "reduce" in operation else {}
    keywords |= {"root": root} if operation in ("reduce", "broadcast", "scatter") else {}
    call = functools.partial(
        getattr(comm, operation), *([send] if operation == "broadcast" else [send, recv]), **keywords
    )
    seconds = 0.0
    for count in (options.warmup_iters, options.iters):
        api.barrier()
        started = time.perf_counter()
        for _ in range(count):
            call()
        device.synchronize()
        seconds = (time.perf_counter() - started) / max(1, count)
    expected: dict[str, Callable[[], Array]] = {
        "all_reduce": lambda: reduced(0, total),
        "reduce": lambda: reduced(0, total) if rank == root else np.zeros(total, dtype),
        "broadcast": lambda: values(root, 0, total),
        "all_gather": lambda: np.concatenate([values(each, 0, block) for each in range(size)]),
        "reduce_scatter": lambda: reduced(rank * block, block),
        "scatter": lambda: values(root, rank * block, block),
        "all_to_all": lambda: np.concatenate([values(each, rank * block, block) for each in range(size)]),
    }
    results = api.exchange((seconds, not options.check or np.array_equal(recv.numpy(), expected[operation]())))
    return total * dtype.itemsize, max(each for each, _ in results), all(correct for _, correct in results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
