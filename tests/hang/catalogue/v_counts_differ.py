"""Rank 1 gives all_gather_v other counts."""

from ring import BUG, dev, rank

import emu

emu.world().all_gather_v(dev.zeros(2), dev.zeros(9), [2, 2, 3 if BUG and rank == 1 else 2])  # HERE
