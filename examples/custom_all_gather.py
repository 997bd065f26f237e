"""An all-gather on HCOMM channels. With an argument, it has that bug: no-ack, no-fence or no-signal."""

import sys

import numpy as np

import emu
from emu import hcomm

ACK, DATA_SIGNAL = 0, 1
COUNT = 1000
bug = sys.argv[1:]

comm, dev = emu.world(), emu.device()
thread = hcomm.Thread(comm, dev.stream())
channels = hcomm.channels(comm, [peer for peer in range(comm.size) if peer != comm.rank])
inbox = hcomm.buffer(comm).view("f4")


def block(buffer, rank):
    return buffer[rank * COUNT : (rank + 1) * COUNT]


def all_gather(send, recv):
    """Each rank writes its block into every peer's buffer, once that peer has said that the buffer is free."""
    for channel in channels if bug != ["no-ack"] else ():
        thread.record(channel, ACK)
    for channel in channels:
        if bug != ["no-ack"]:
            thread.wait(channel, ACK)
        thread.write_nbi(channel, block(channel.peer_buffer.view("f4"), comm.rank), send)
    for channel in channels:
        if bug != ["no-fence"]:
            thread.fence(channel)
        if bug != ["no-signal"] or comm.rank != 1:
            thread.record(channel, DATA_SIGNAL)
    thread.copy(block(recv, comm.rank), send)
    for channel in channels:
        thread.wait(channel, DATA_SIGNAL)
        thread.copy(block(recv, channel.peer), block(inbox, channel.peer))


data = np.random.default_rng(0).random((2, comm.size, COUNT), "f4")
results = [dev.empty(comm.size * COUNT) for _ in data]
for step, recv in zip(data[:1] if bug == ["no-signal"] else data, results, strict=False):
    all_gather(dev.array(step[comm.rank]), recv)
thread.synchronize()
if bug != ["no-signal"]:
    assert all(np.array_equal(recv.numpy(), step.ravel()) for step, recv in zip(data, results, strict=True))
    emu.barrier()
    if comm.rank == 0:
        print(f"ok: {comm.size} ranks")
