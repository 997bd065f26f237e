"""Rank 2 broadcasts another data type."""

from ring import BUG, dev, rank

import emu

emu.world().broadcast(dev.zeros(4, "i4" if BUG and rank == 2 else "f4"))  # HERE
