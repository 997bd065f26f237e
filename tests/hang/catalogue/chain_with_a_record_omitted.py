"""Rank 3 does not pass the signal down the chain."""

from ring import BUG, mine, rank, right, s, size

import emu

if rank:
    s.wait(mine)  # HERE
if rank < size - 1 and not (BUG and rank == 3):
    s.record(right)
s.synchronize()
emu.barrier()
