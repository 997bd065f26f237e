"""Rank 0 records again without knowing that rank 1 has waited."""

import time

from ring import BUG, ack, mine, rank, right, right_ack, s

if rank == 0:
    for _ in range(2):
        s.record(right)  # HERE
        if not BUG:
            s.wait(ack)
if rank == 1:
    if BUG:
        time.sleep(0.5)
    for _ in range(2):
        s.wait(mine)
        if not BUG:
            s.record(right_ack)
s.synchronize()
