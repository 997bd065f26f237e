"""Rank 0 is late, and the wait that times out is at the other end of the chain."""

import time

from ring import BUG, FOR_EVER, mine, rank, right, s, size

if rank == 0 and BUG:
    time.sleep(FOR_EVER)  # HERE
if rank:
    s.wait(mine, timeout=1 if BUG and rank == size - 1 else 80)
if rank < size - 1:
    s.record(right)
s.synchronize()
