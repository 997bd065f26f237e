"""Rank 0 exits without recording, and the busy ranks may not open that notify."""

import time

from ring import BUG, FOR_EVER, mine, rank, right, s

if BUG and rank > 1:
    time.sleep(FOR_EVER)
if not (BUG and rank == 0):
    s.record(right)
if rank:
    s.wait(mine)  # HERE
s.synchronize()
