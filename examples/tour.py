"""Each rank sends its numbers to the next one. Run with: emurun -n 4 examples/tour.py"""

import numpy as np

import emu

rank, size = emu.rank(), emu.world_size()
dev = emu.device()
s = dev.stream()

x = dev.array(np.arange(8, dtype="f4") + 10 * rank)
y = dev.zeros(8, "f4")
ready = dev.notify(name="ready")

keys = emu.exchange((y.export(), ready.export()))
right = (rank + 1) % size
peer_y, peer_ready = dev.open_memory(keys[right][0]), dev.open_notify(keys[right][1])

s.copy(peer_y, x)  # destination first
s.record(peer_ready)
s.wait(ready, timeout=5)
s.launch(lambda a, out: np.negative(a, out=out), reads=[y], writes=[x])
s.sleep(0.01)
s.callback(lambda: print(f"rank {rank} is done"))
s.synchronize()

assert np.array_equal(x.numpy(), -(np.arange(8) + 10 * ((rank - 1) % size)))
emu.barrier()  # importers are done before any exporter leaves
