"""Two ranks disagree on a count, so there is no majority."""

from ring import BUG, dev, rank

import emu

comm = emu.world(algorithm="ring")
x = dev.zeros(1024)
for part in (x, x[:1000] if BUG and rank else x):
    comm.all_reduce(part, part)  # HERE
dev.synchronize()
