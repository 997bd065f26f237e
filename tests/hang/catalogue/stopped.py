"""Rank 0 is stopped before it records."""

import os
import signal

from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    os.kill(os.getpid(), signal.SIGSTOP)
s.record(right)
s.wait(mine)  # HERE
s.synchronize()
emu.barrier()
