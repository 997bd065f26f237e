"""Rank 1 waits on a notify that no other rank can open."""

import time

from ring import BUG, FOR_EVER, dev, rank, s

if rank == 1:
    local = dev.notify("local")
    if not BUG:
        s.record(local)
    s.wait(local)  # HERE
    s.synchronize()
elif BUG:
    time.sleep(FOR_EVER)
