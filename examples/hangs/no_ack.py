"""Rank 0 reuses a notify without knowing that rank 1 has consumed it. Give --fixed for the mended program."""

import sys

import emu

fixed = "--fixed" in sys.argv
dev = emu.device()
s, mine = dev.stream(), dev.notify(name="full" if emu.rank() else "ack")
theirs = dev.open_notify(emu.exchange(mine.export())[1 - emu.rank()])

for _ in range(3):
    if emu.rank() == 0:
        s.record(theirs)
        if fixed:
            s.wait(mine)
    else:
        s.sleep(0.3)
        s.wait(mine)
        if fixed:
            s.record(theirs)
s.synchronize()
emu.barrier()
