"""The callback that would record is queued behind a wait that never ends."""

from ring import BUG, dev, mine, rank, right, s

import emu

if rank == 0:
    gate = dev.notify("gate")
    side = dev.stream()
    s.wait(gate)  # HERE
    s.callback(lambda: side.record(right))
    if not BUG:
        side.record(gate)
else:
    s.wait(mine)
    s.synchronize()
emu.barrier()
