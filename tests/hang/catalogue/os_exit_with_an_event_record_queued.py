"""Rank 0 calls os._exit before its stream has recorded the event."""

import os

from ring import BUG, FOR_EVER, dev, rank, s

import emu

own = dev.event()
event = dev.open_event(emu.exchange(own.export())[0])
if rank == 0:
    s.sleep(FOR_EVER if BUG else 0)
    s.record(event)
emu.barrier()
if rank == 0 and BUG:
    os._exit(0)
event.synchronize()  # HERE
