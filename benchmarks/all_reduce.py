"""fp32 AllReduce plus synchronize, beside Open MPI (mpi4py, shared memory) on the same number of ranks."""

import functools
import sys
import time

import numpy as np
from common import emurun, interleave, mpirun, output_of

ROWS = [(2, 16 << 20, 30), (8, 16 << 20, 10), (8, 1 << 20, 100), (8, 1 << 10, 2000)]  # ranks, bytes, calls


def be_rank(library: str, nbytes: int, calls: int) -> None:
    values = np.ones(nbytes // 4, "f4")
    if library == "emu":
        import emu

        comm, dev = emu.world(), emu.device()
        s, send, recv = dev.stream(), dev.array(values), dev.zeros(values.size)
        gather, result = emu.exchange, recv.numpy

        def call() -> None:
            comm.all_reduce(send, recv, stream=s)
            s.synchronize()

    else:
        from mpi4py import MPI

        comm, out = MPI.COMM_WORLD, np.zeros_like(values)
        call, gather, result = functools.partial(comm.Allreduce, values, out), comm.allgather, out.copy
    for count in (max(3, calls // 10), calls):
        gather(None)
        started = time.perf_counter()
        for _ in range(count):
            call()
        seconds = (time.perf_counter() - started) / count
    slowest = max(gather(seconds))
    assert (result() == comm.size).all()
    if comm.rank == 0:
        print(slowest * 1e6)


def microseconds(launcher: list[str], *arguments: object) -> float:
    return float(output_of([*launcher, sys.executable, __file__, *map(str, arguments)]))


if len(sys.argv) > 1:
    be_rank(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
else:
    for ranks, nbytes, calls in ROWS:
        launchers = {"emu": emurun(ranks), "mpi": [*mpirun(ranks), "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]}
        rows = {
            f"{name}, {ranks} ranks, {nbytes >> 10} KiB": functools.partial(microseconds, launcher, name, nbytes, calls)
            for name, launcher in launchers.items()
        }
        ours, theirs = interleave(5, "µs", rows)
        print(f"  {theirs / ours:.2f} times as fast" if ours < theirs else f"  {ours / theirs:.2f} times as slow")
