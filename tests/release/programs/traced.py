"""Two ranks that run many types of task, and end in a wait. The pinned trace holds this file's line numbers."""

import contextlib

import emu
from emu import aiv


def double(values):
    values *= 2


def progress():
    pass


def idle(core):
    pass


device = emu.device()
comm = emu.world()
peer = 1 - emu.rank()
stream = device.stream("main")
other = device.stream("other")
source = device.zeros(4)
target = device.zeros(4)
ready = device.notify("ready")
peer_ready = device.open_notify(emu.exchange(ready.export())[peer])

comm.all_reduce(source, target, stream=stream)
comm.batch_send_recv([("send", source, peer), ("recv", target, peer)], stream=stream)
aiv.Workspace(comm).launch(idle, 1, stream=stream, tag=2)
if emu.rank() == 0:
    comm.send(source, peer, stream=stream)
    stream.copy(target, source)
    stream.reduce(target, source)
    stream.launch(double, writes=[target], attributes={"schem_mode": 1})
    stream.callback(progress)
    stream.sleep(0.01)
    stream.record(peer_ready)
    emu.inject("fail:type=memcpy")
    stream.copy(target, source)
    with contextlib.suppress(emu.EmuError):
        stream.synchronize()
    emu.barrier()
else:
    comm.recv(target, peer, stream=stream)
    stream.wait(ready)
    copied = device.event("copied")
    stream.record(copied)
    other.set_qos(emu.QosConfig(qos=3), emu.QosStreamType.STREAM_OTHERS, emu.QosEngineType.AI)
    other.wait(copied)
    other.synchronize()
    emu.barrier()
    stream.wait(ready)  # rank 0 exits without a second record
    stream.synchronize()
