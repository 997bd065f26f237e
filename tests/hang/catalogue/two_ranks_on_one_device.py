"""Ranks 0 and 2 join a communicator from the same device."""

from ring import BUG, rank

import emu

emu.device(0 if BUG and rank == 2 else rank)
emu.world()  # HERE
