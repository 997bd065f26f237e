"""Rank 0 exits with status 7 before it records."""

import sys

from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    sys.exit(7)  # HERE
s.record(right)
s.wait(mine)
s.synchronize()
emu.barrier()
