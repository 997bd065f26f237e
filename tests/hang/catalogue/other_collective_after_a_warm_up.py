"""After nine calls that agree, rank 1 makes a different collective."""

from ring import BUG, dev, rank

import emu

comm = emu.world()
x, y = dev.zeros(8), dev.zeros(8)
for _ in range(9):
    comm.all_reduce(x, y)
    dev.synchronize()
if BUG and rank == 1:
    comm.all_gather(x[:2], y)  # HERE
else:
    comm.all_to_all(x, y)  # HERE
dev.synchronize()
