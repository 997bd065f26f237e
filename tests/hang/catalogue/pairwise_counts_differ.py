"""Rank 0 sends rank 2 more than rank 2 receives."""

from ring import BUG, dev, rank

import emu

emu.world().all_to_all_v(dev.zeros(9), dev.zeros(9), [1, 1, 2 if BUG and rank == 0 else 1], [1, 1, 1])  # HERE
