"""Each record waits for an event, which is queued behind the rank's own wait."""

from ring import BUG, dev, mine, right, s

other = dev.stream()
event = dev.event("copied")
s.wait(mine)  # HERE
s.record(event)
if BUG:
    other.wait(event)  # HERE
other.record(right)
dev.synchronize()
