"""Rank 0's record is queued behind a kernel that never returns."""

import threading

from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    s.launch(threading.Event().wait)  # HERE
s.record(right)
s.wait(mine)
s.synchronize()
emu.barrier()
