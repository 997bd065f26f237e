"""Rank 0 prints a notify's key, so another program might record it, and waits for 1.5 s."""

import emu

dev = emu.device()
s = dev.stream()
notify = dev.notify()
if emu.rank() == 0:
    print(notify.export(), flush=True)
    s.wait(notify, timeout=1.5)
    s.synchronize()
emu.barrier()
