"""Rank 0 reads an empty pipe before it records."""

import os

from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    os.read(os.pipe()[0], 1)  # HERE
s.record(right)
s.wait(mine)
s.synchronize()
emu.barrier()
