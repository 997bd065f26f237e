"""Rank 40 does not pass the signal round the ring, and waits for the second lap."""

from ring import BUG, ack, mine, rank, right, right_ack, s, size

if rank:
    s.wait(mine)  # HERE
if not (BUG and rank == 40):
    s.record(right)
if rank == 0:
    s.wait(mine)
    s.record(right_ack)
if rank:
    s.wait(ack)
if 0 < rank < size - 1:
    s.record(right_ack)
s.synchronize()
