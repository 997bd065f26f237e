"""A kernel fails, so its stream drops the record that follows it."""

from ring import BUG, ack, dev, mine, rank, right, s

import emu

if rank == 0:
    halting = dev.stream(stop_on_failure=True)
    halting.wait(ack)
    halting.launch(lambda: 1 / 0 if BUG else None)  # HERE
    halting.record(right)
    s.record(ack)
else:
    s.wait(mine)
    s.synchronize()
emu.barrier()
