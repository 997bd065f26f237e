"""Two all_reduce calls, whose schedule lacks all steps of the kind that the argument names."""

import sys

import emu
from emu.collective import lowering

lower = lowering.lower
lowering.lower = lambda *args: (step for step in lower(*args) if getattr(step, "kind", "") != sys.argv[1])

x = emu.device().zeros(64)
comm = emu.world(algorithm="multi-ring")
comm.all_reduce(x, x)
comm.all_reduce(x, x)
emu.device().synchronize()
emu.barrier()
