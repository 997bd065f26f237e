"""Every rank waits before it records, and never synchronizes."""

from ring import BUG, mine, right, s

if not BUG:
    s.record(right)
s.wait(mine)  # HERE
if BUG:
    s.record(right)  # HERE
