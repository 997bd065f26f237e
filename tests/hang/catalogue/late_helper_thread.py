"""The thread that is to record for rank 0 is late."""

import time

from ring import BUG, FOR_EVER, dev, in_thread, mine, rank, right, s

import emu


def helper():
    time.sleep(FOR_EVER if BUG and rank == 0 else 0.7)  # HERE
    dev.stream().record(right)


in_thread(helper, name="feeder", daemon=BUG)
s.wait(mine)
s.synchronize()
emu.barrier()
