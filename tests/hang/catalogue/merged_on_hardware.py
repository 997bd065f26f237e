"""Two records merge, so rank 1's second wait never ends."""

from ring import BUG, ack, mine, rank, right, right_ack, s

import emu

if rank == 0:
    s.record(right)  # HERE
    s.record(right if BUG else right_ack)  # HERE
s.synchronize()
emu.barrier()
if rank == 1:
    s.wait(mine)
    s.wait(mine if BUG else ack)
