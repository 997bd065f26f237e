"""A thread that might break the cycle ends after a second."""

import time

from ring import BUG, in_thread, mine, right, s

if not BUG:
    s.record(right)
s.wait(mine)  # HERE
if BUG:
    s.record(right)  # HERE
in_thread(lambda: time.sleep(1))
s.synchronize()
