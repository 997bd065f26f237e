"""Rank 1 opens memory that rank 0 has freed."""

from ring import BUG, dev, rank

import emu

x = dev.zeros(1)
key = emu.exchange(x.export())[0]
if BUG:
    x.free()
emu.barrier()
if rank == 1:
    dev.open_memory(key)  # HERE
emu.barrier()
