"""A kernel of rank 0 raises before the rank records."""

from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    s.launch(lambda: 1 / 0)  # HERE
    s.synchronize()
s.record(right)
s.wait(mine)
s.synchronize()
emu.barrier()
