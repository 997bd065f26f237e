"""Rank 9 skips the last all_reduce, and goes on to a barrier."""

from ring import BUG, dev, rank

import emu

comm = emu.world()
x = dev.zeros(8)
for step in range(20):
    if not (BUG and rank == 9 and step == 19):
        comm.all_reduce(x, x)  # HERE
    dev.synchronize()
emu.barrier()  # HERE
