"""Rank 0 is killed before it records."""

import os

from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    os.kill(os.getpid(), 9)
s.record(right)
s.wait(mine)  # HERE
s.synchronize()
emu.barrier()
