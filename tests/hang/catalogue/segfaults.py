"""Rank 0 crashes before it records."""

import ctypes

from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    ctypes.string_at(0)  # HERE
s.record(right)
s.wait(mine)
s.synchronize()
emu.barrier()
