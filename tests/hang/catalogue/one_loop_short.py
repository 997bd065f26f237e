"""Rank 1 passes the token on twice, and the others three times."""

from ring import BUG, mine, rank, right, s

for _ in range(2 if BUG and rank == 1 else 3):
    if rank == 0:
        s.record(right)
    s.wait(mine)  # HERE
    if rank != 0:
        s.record(right)
s.synchronize()
