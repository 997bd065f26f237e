"""Ranks 1 and 2 use two communicators in opposite orders."""

from ring import BUG, dev, rank

import emu

world = emu.world()
x = dev.zeros(4)
if rank:
    a, b = world.split([1, 2], name="A"), world.split([1, 2], name="B")
    for comm in (b, a) if BUG and rank == 2 else (a, b):
        comm.all_reduce(x, x)  # HERE
