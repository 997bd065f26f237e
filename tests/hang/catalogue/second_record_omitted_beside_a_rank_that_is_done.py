"""Rank 1 owes rank 0 a second record. Rank 2 could record too, but has ended."""

from ring import BUG, ack, dev, keys, mine, rank, right, right_ack, s

root = dev.open_notify(keys[0][0])
if rank == 0:
    s.wait(mine)
    s.record(right)
    s.wait(mine)  # HERE
    s.record(right_ack)
if rank == 1:
    s.record(root)
    s.wait(mine)
    if not BUG:
        s.record(root)
    s.wait(ack)
s.synchronize()
