"""The callback that would record is queued behind a long sleep."""

from ring import BUG, FOR_EVER, mine, rank, right, s

import emu

if rank == 0:
    s.sleep(FOR_EVER if BUG else 0)  # HERE
    s.callback(lambda: s.record(right))
else:
    s.wait(mine)
    s.synchronize()
emu.barrier()
