"""The hosts of a cycle block because their streams' queues are full."""

from ring import BUG, mine, right, s

if not BUG:
    s.record(right)
s.wait(mine)  # HERE
if BUG:
    s.record(right)  # HERE
for _ in range(3000):
    s.sleep(0)
