"""A wait of rank 0 times out, but nobody synchronizes its stream, and the job goes on."""

import time

import emu

dev = emu.device()
notify = dev.notify()
emu.exchange(notify.export())
if emu.rank() == 0:
    dev.stream().wait(notify, timeout=0.2)
    emu.barrier()
time.sleep(1000)
