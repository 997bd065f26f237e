"""Rank 0 reduces with another operator."""

from ring import BUG, dev, rank

import emu

x = dev.zeros(4)
emu.world().all_reduce(x, x, "max" if BUG and not rank else "sum")  # HERE
