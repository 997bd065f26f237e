"""Threads synchronize on a cycle after the main threads have returned."""

from ring import BUG, in_thread, mine, right, s

if not BUG:
    s.record(right)
s.wait(mine)  # HERE
if BUG:
    s.record(right)  # HERE
in_thread(s.synchronize)
