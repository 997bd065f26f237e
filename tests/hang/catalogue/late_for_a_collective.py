"""Rank 3 is late for an all_reduce."""

import time

from ring import BUG, FOR_EVER, dev, rank

import emu

comm = emu.world(exec_timeout=1 if BUG else 80)
x = dev.zeros(8)
if BUG and rank == 3:
    time.sleep(FOR_EVER)  # HERE
for _ in range(9):
    comm.all_reduce(x, x)  # HERE
dev.synchronize()
