"""Rank 0 receives more than rank 1 sends."""

from ring import BUG, dev, rank

import emu

comm = emu.world()
if rank:
    comm.send(dev.zeros(4), 0)  # HERE
else:
    comm.recv(dev.zeros(5 if BUG else 4), 1)  # HERE
