"""Rank 0 signals from another stream than the one that copies. Give --fixed for the mended program."""

import sys

import emu

dev = emu.device()
s, side = dev.stream(), dev.stream()
inbox, full = dev.zeros(8, name="inbox"), dev.notify(name="full")
memory_key, notify_key = emu.exchange((inbox.export(), full.export()))[1]

if emu.rank() == 0:
    s.copy(dev.open_memory(memory_key), dev.array(range(8), "f4"))
    (s if "--fixed" in sys.argv else side).record(dev.open_notify(notify_key))
else:
    s.wait(full)
    s.copy(dev.empty(8), inbox)
dev.synchronize()
emu.barrier()
