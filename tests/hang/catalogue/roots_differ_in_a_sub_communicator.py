"""Rank 3 names another root in a communicator of three of the ranks."""

from ring import BUG, dev, rank

import emu

comm = emu.world()
if rank > 1:
    comm.split([4, 3, 2]).broadcast(dev.zeros(4), root=1 if BUG and rank == 3 else 0)  # HERE
