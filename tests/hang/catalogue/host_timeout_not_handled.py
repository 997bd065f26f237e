"""Rank 1's synchronize times out because rank 0 is late, and nothing handles the error."""

import time

from ring import BUG, FOR_EVER, mine, rank, right, s

if rank == 0:
    time.sleep(FOR_EVER if BUG else 0)
    s.record(right)
if rank == 1:
    s.wait(mine)  # HERE
s.synchronize(timeout=0.5 if BUG else 80)  # HERE
