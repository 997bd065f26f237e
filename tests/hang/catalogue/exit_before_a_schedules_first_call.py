"""Rank 0 has exited when rank 1 makes the first call of a ring schedule."""

import os
import sys
import time

from ring import BUG, dev, pids, rank

import emu

comm = emu.world(algorithm="ring")
x = dev.zeros(8)
if BUG and rank == 0:
    comm.destroy()
    sys.exit()
while BUG and os.path.exists(f"/proc/{pids[0]}"):
    time.sleep(0.01)
comm.all_reduce(x, x)  # HERE
