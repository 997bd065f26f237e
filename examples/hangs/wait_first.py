"""Every rank waits for its neighbour before it signals. Give --fixed for the mended program."""

import sys

import emu

rank, size = emu.rank(), emu.world_size()
dev = emu.device()
s, ready = dev.stream(), dev.notify(name="ready")
right_ready = dev.open_notify(emu.exchange(ready.export())[(rank + 1) % size])

if "--fixed" in sys.argv:
    s.record(right_ready)
    s.wait(ready)
else:
    s.wait(ready)
    s.record(right_ready)
s.synchronize()
emu.barrier()
