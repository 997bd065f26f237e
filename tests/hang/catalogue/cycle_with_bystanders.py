"""Ranks 0 and 1 wait for each other, and the rest wait for them in a barrier."""

from ring import BUG, ack, dev, keys, rank, s

import emu

if rank < 2:
    other = dev.open_notify(keys[1 - rank][1])
    if not BUG:
        s.record(other)
    s.wait(ack)  # HERE
    if BUG:
        s.record(other)  # HERE
s.synchronize()
emu.barrier()
