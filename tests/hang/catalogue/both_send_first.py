"""Both ranks send before they receive."""

from ring import BUG, dev, rank

import emu

comm = emu.world()
x, y = dev.zeros(4), dev.zeros(4)
if rank and not BUG:
    comm.recv(y, 1 - rank)
comm.send(x, 1 - rank)  # HERE
if BUG or not rank:
    comm.recv(y, 1 - rank)  # HERE
