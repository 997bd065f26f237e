"""An all-reduce as an AIV kernel. With an argument, it has that bug: no-barrier, no-sync, stale-tag or overshoot."""

import sys

import numpy as np

import emu
from emu import aiv

READY, DONE = 0, 1
COUNT = 4096
bug = sys.argv[1:]


def all_reduce(core):
    """Block j adds rank j's data to the output. The block of the rank itself goes first, and stages that data."""
    peer, send, recv = core.block, core.op.input, core.op.output
    local = core.local(COUNT, "f4")

    def flag(rank, kind, sender):
        return core.flag(rank, kind * core.size + sender)

    if peer == core.rank:
        core.copy(local, send)
        core.sync("MTE2_MTE3")
        core.copy(core.data(core.rank, "f4")[:COUNT], local)
        core.copy(recv, local)
        if bug != ["no-barrier"]:
            core.barrier()
        for rank in range(core.size):
            if bug == ["overshoot"]:
                core.add_signal(flag(rank, READY, core.rank), 1 + (core.rank == 1 and rank == 0))
            elif bug != ["stale-tag"] or (core.rank, rank, core.tag) != (1, 0, 2):
                core.set_signal(flag(rank, READY, core.rank), core.tag)
        return
    core.wait_signal(flag(core.rank, READY, peer), core.tag, writer=peer)
    core.copy(local, core.data(peer, "f4")[:COUNT])
    core.sync("MTE2_MTE3" if bug != ["no-sync"] else "S_MTE3")
    core.set_signal(flag(peer, DONE, core.rank), core.tag)
    core.wait_signal(flag(core.rank, READY, core.rank), core.tag, writer=core.rank)
    core.copy(recv, local, "sum")
    core.wait_signal(flag(core.rank, DONE, peer), core.tag, writer=peer)  # so that the next launch can stage again


comm, dev = emu.world(), emu.device()
workspace = aiv.Workspace(comm)
data = np.random.default_rng(0).integers(-100, 100, (2, comm.size, COUNT)).astype("f4")
results = [dev.empty(COUNT) for _ in data]
for step, recv in zip(data, results, strict=True):
    workspace.launch(all_reduce, comm.size, aiv.OpArgs(dev.array(step[comm.rank]), recv, COUNT))
dev.synchronize()
assert all(np.array_equal(recv.numpy(), step.sum(0)) for step, recv in zip(data, results, strict=True))
emu.barrier()
if comm.rank == 0:
    print(f"ok: {comm.size} ranks")
