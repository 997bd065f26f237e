"""Rank 0 enters a barrier before the record that rank 1 needs to get there."""

from ring import BUG, mine, rank, right, s

import emu

if rank == 0:
    if BUG:
        emu.barrier()  # HERE
    s.record(right)
    if not BUG:
        emu.barrier()
else:
    s.wait(mine)
    s.synchronize()  # HERE
    emu.barrier()
