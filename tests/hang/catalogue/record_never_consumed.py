"""Rank 0 records twice and nobody waits. In stub mode the second record blocks."""

from ring import BUG, rank, right, s

import emu

if rank == 0:
    for _ in range(2 if BUG else 1):
        s.record(right)  # HERE
s.synchronize()
emu.barrier()
