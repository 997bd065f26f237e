"""A thread that might break the cycle never ends."""

import threading

from ring import BUG, in_thread, mine, right, s

if not BUG:
    s.record(right)
s.wait(mine)  # HERE
if BUG:
    s.record(right)  # HERE
in_thread(lambda: threading.Event().wait(999), daemon=True)
s.synchronize()
