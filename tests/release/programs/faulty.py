"""Two ranks with the fault that the argument names. The pinned reports hold this file's line numbers."""

import sys

import emu

kind = sys.argv[1]
device = emu.device()
stream = device.stream("main")
data = device.zeros(4, name="data")

if kind == "deadlock":
    mine = device.notify("ready")
    theirs = device.open_notify(emu.exchange(mine.export())[1 - emu.rank()])
    stream.wait(mine)
    stream.record(theirs)
elif kind == "rank-failed" and emu.rank() == 1:
    raise ValueError("no input")
elif kind == "collective-mismatch":
    emu.world().all_reduce(data, data, op=["sum", "max"][emu.rank()], stream=stream)
elif kind == "race" and emu.rank() == 1:
    source = device.zeros(4, name="source")
    stream.copy(data, source)
    device.stream("other").copy(data, source)
device.synchronize()
