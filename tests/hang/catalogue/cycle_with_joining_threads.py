"""The main threads of a cycle only join the threads that synchronize."""

from ring import BUG, in_thread, mine, right, s

if not BUG:
    s.record(right)
s.wait(mine)  # HERE
if BUG:
    s.record(right)  # HERE
in_thread(s.synchronize).join()
