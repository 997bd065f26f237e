"""Rank 5 makes one all_reduce fewer, and exits."""

from ring import BUG, dev, rank

import emu

comm = emu.world(algorithm="ring")
x = dev.zeros(8)
for _ in range(2 if BUG and rank == 5 else 3):
    comm.all_reduce(x, x)  # HERE
comm.destroy()
