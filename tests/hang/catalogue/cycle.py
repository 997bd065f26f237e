"""Every rank waits before it records."""

from ring import BUG, mine, right, s

if not BUG:
    s.record(right)
s.wait(mine)  # HERE
if BUG:
    s.record(right)  # HERE
s.synchronize()
