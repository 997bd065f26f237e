"""Rank 0 raises before it records."""

from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    raise ValueError("no data")  # HERE
s.record(right)
s.wait(mine)
s.synchronize()
emu.barrier()
