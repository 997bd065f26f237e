"""64 ranks launch, meet at a barrier and exit: emurun beside Open MPI's mpirun with mpi4py."""

import sys
import time

from common import emurun, interleave, mpirun, output_of

RANKS = 64


def seconds(launcher: list[str], program: str) -> float:
    started = time.perf_counter()
    output_of([*launcher, sys.executable, "-c", program])
    return time.perf_counter() - started


ours, theirs = interleave(
    5,
    "s",
    {
        "emurun": lambda: seconds(emurun(RANKS), "import emu; emu.device(); emu.barrier()"),
        "mpirun": lambda: seconds(mpirun(RANKS), "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"),
    },
)
print(f"emurun is {theirs / ours:.1f} times as fast")
