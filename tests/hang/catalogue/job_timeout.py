"""Rank 0 sleeps for longer than the job may run."""

import time

from ring import BUG, FOR_EVER, mine, rank, right, s

import emu

if rank == 0 and BUG:
    time.sleep(FOR_EVER)  # HERE
s.record(right)
s.wait(mine)
s.synchronize()
emu.barrier()
