"""Each rank queues a record behind the wait that needs it."""

from ring import BUG, dev, s

local = dev.notify()
s.wait(local)  # HERE
(s if BUG else dev.stream()).record(local)  # HERE
dev.synchronize()
