"""Rank 0 loads its data while the others' waits run out. Give --fixed for the mended program."""

import sys
import time

import emu


def load_data():
    time.sleep(4)


dev = emu.device()
s, loaded = dev.stream(), dev.notify(name="loaded")
keys = emu.exchange(loaded.export())

if emu.rank() == 0:
    others = [dev.open_notify(key) for key in keys[1:]]
    load_data()
    for notify in others:
        s.record(notify)
else:
    s.wait(loaded, timeout=60 if "--fixed" in sys.argv else 1)
s.synchronize()
emu.barrier()
