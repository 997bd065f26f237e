"""What every program in this folder starts from. Importing it makes the ranks a ring.

Each rank has a stream and owns two notifies, and has opened those of its right neighbour. A program has its fault if
it is given the argument "bug", and is otherwise its own clean twin. With "allow", only the left neighbour may open a
rank's notifies.
"""

import os
import sys
import threading

import emu

BUG = "bug" in sys.argv
FOR_EVER = 1000  # seconds

rank = emu.rank()
size = emu.world_size()
dev = emu.device()
s = dev.stream()
mine = dev.notify("ready")
ack = dev.notify("ack")
pids = emu.exchange(os.getpid())
allow = [pids[rank - 1]] if "allow" in sys.argv else None
keys = emu.exchange((mine.export(allow), ack.export(allow)))
right, right_ack = map(dev.open_notify, keys[(rank + 1) % size])
emu.barrier()


def in_thread(function, **options):
    def run():
        emu.device()
        function()

    thread = threading.Thread(target=run, **options)
    thread.start()
    return thread
