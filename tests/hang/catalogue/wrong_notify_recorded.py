"""Rank 2 records the wrong one of its neighbour's notifies."""

from ring import BUG, mine, rank, right, right_ack, s

import emu

s.record(right_ack if BUG and rank == 2 else right)
s.wait(mine)  # HERE
s.synchronize()
emu.barrier()
