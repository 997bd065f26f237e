"""A lone script waits on a notify that nobody records, catches the error, and goes on."""

import math

import emu

dev = emu.device()
s = dev.stream()
never = dev.notify("never")
s.wait(never, timeout=math.inf)  # HERE
try:
    s.synchronize()
except emu.EmuError as error:
    (finding,) = error.findings
    print(error.code, finding["kind"], finding["sites"][0]["line"], "s.wait(never, timeout=math.inf)" in str(error))
s.record(never)
s.wait(never)
s.synchronize()
