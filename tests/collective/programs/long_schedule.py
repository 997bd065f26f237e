"""A gather of rank 0's data, in many rounds through a buffer of 1 MB; and then a call that must wait for room."""

import sys

import numpy as np

import emu

count = int(sys.argv[1])
dev = emu.device()
comm = emu.world(algorithm="multi-ring", buffer_size=1)
counts = [count] + [0] * (comm.size - 1)
pattern = np.tile(np.arange(251, dtype="u1"), count // 251 + 1)[:count]
send = dev.array(pattern[: counts[comm.rank]])
recv = dev.empty(count, "u1")
comm.all_gather_v(send, recv, counts)
comm.barrier()
dev.synchronize()
assert np.array_equal(recv.numpy(), pattern)
