"""Rank 0 computes for ever before it records."""

import numpy as np
from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    while True:
        np.ones(999).sum()  # HERE
s.record(right)
s.wait(mine)
s.synchronize()
emu.barrier()
