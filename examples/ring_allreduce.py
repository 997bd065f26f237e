"""A ring all-reduce from notifies and peer memory, checked against NumPy.

    emurun -n 8 examples/ring_allreduce.py [--mib 16]

Each rank's data is cut into one chunk per rank. For size - 1 steps every rank adds a chunk into its right neighbour's
data, after which each holds one finished chunk. In size - 1 more steps the finished chunks are copied round the ring.
"""

import argparse
import sys
import time

import numpy as np

import emu

parser = argparse.ArgumentParser()
parser.add_argument("--mib", type=float, default=16, help="MiB per rank")
count = int(parser.parse_args().mib * 2**20) // 4


def values_of(rank, positions):
    """Small whole numbers, so that float32 sums are exact in any order."""
    return ((positions * (2 * rank + 1) + rank) & 1023).astype("f4")


rank, size = emu.rank(), emu.world_size()
left, right = (rank - 1) % size, (rank + 1) % size
dev = emu.device()
s = dev.stream()

data = dev.array(values_of(rank, np.arange(count, dtype="u4")), name="data")
room = dev.notify(name="room")  # set by the right neighbour: it is ready for the next chunk
arrived = dev.notify(name="arrived")  # set by the left neighbour: the chunk is here

keys = emu.exchange({"data": data.export(), "room": room.export(), "arrived": arrived.export()})
right_data = dev.open_memory(keys[right]["data"])
right_arrived = dev.open_notify(keys[right]["arrived"])
left_room = dev.open_notify(keys[left]["room"])


def chunk(index):
    index %= size
    return slice(index * count // size, (index + 1) * count // size)


started = time.perf_counter()
for step in range(2 * (size - 1)):
    part = chunk(rank - step)
    s.record(left_room)
    s.wait(room)
    if step < size - 1:
        s.reduce(right_data[part], data[part], op="sum")
    else:
        s.copy(right_data[part], data[part])
    s.record(right_arrived)
    s.wait(arrived)
s.synchronize()
seconds = time.perf_counter() - started

# Each rank works out one chunk with NumPy, and compares that chunk of every rank's result with it.
part = chunk(rank)
positions = np.arange(part.start, part.stop, dtype="u4")
expected = sum(values_of(peer, positions) for peer in range(size))
emu.barrier()
correct = all(np.array_equal(dev.open_memory(key["data"])[part].numpy(), expected) for key in keys)

if not all(emu.exchange(correct)):
    sys.exit("the result differs from NumPy's")
if rank == 0:
    print(f"ok: {size} ranks reduced {data.nbytes / 2**20:g} MiB each in {seconds:.2f} s, and match NumPy")
