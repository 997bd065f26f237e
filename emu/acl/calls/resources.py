"""HCOMM's control plane: threads, channels, shared memory and windows, as handles and addresses."""

import ctypes
import os
import struct
from typing import Any

from emu import hcomm
from emu.acl.calls.communicators import using
from emu.acl.declarations import Header
from emu.acl.failures import NotEmulated, Routine, null
from emu.acl.pointers import address_of
from emu.acl.state import runtime
from emu.comm.state import CommState, state_of
from emu.errors import EmuError, HcclCode
from emu.hcomm.channel import ChannelRequest, acquire, check_tag
from emu.hcomm.constants import CommEngine, CommProtocol, below, member_of
from emu.memory import host
from emu.memory.buffer import Buffer, allocate

res, channel = Header("hccl/hccl_res.h", "hcomm"), Header("hccl/hccl_channel.h", "hcomm")
window = Header("hccl/hccl_sym_win.h", "hcomm")
MAX_THREADS = 1024
_CHANNEL_MAGIC = 0x0F0F0F0F
_COMM_MEM = struct.Struct("i4xQQ")
_BUFFER_TAG = "HcclBuffer"
_ANY_CHIP = "It works on every chip"


class _Owned:
    """The handles and addresses that were given out for one communicator, and go with it."""

    def __init__(self, comm_state: CommState) -> None:
        self._state = runtime()
        self.device = comm_state.device
        self.handles: dict[object, int] = {}
        self.shown: dict[object, Buffer] = {}
        self.registered: dict[str, _Registered] = {}
        self.contexts: dict[tuple[str, int], Buffer] = {}
        self.tables: dict[int, tuple[Any, ...]] = {}  # that the program has pointers into, by channel
        comm_state.at_end(self._forget)

    def handle(self, thing: object) -> int:
        if thing not in self.handles:
            self.handles[thing] = self._state.add(thing)
        return self.handles[thing]

    def address(self, buffer: Buffer) -> int:
        """Make it one that other calls accept."""
        if buffer.region not in self.shown:
            self.shown[buffer.region] = buffer
            self._state.pointers.add(buffer.region)
        return address_of(buffer)

    def _forget(self) -> None:
        for handle in self.handles.values():
            self._state.objects.pop(handle, None)
        for buffer in self.shown.values():
            self._state.pointers.remove(buffer.region)


class _Registered:
    def __init__(self, tag: str, buffer: Buffer) -> None:
        self.tag, self.buffer = tag, buffer


class _Window:
    def __init__(self, made: hcomm.Window, own: Buffer, owned: _Owned) -> None:
        self.made, self.own, self.owned = made, own, owned


def _owned(handle: int) -> _Owned:
    with using(handle) as comm:
        return state_of(comm).part(_Owned)


@res("HcclResult HcclGetHcclBuffer(HcclComm comm, OUT void **buffer, OUT uint64_t *size)", "Collectives do not use it")
def get_hccl_buffer(handle: int) -> tuple[int, int]:
    with using(handle) as comm:
        buffer = hcomm.buffer(comm)
    return _owned(handle).address(buffer), buffer.nbytes


@res(
    """HcclResult HcclThreadAcquire(HcclComm comm, CommEngine engine, uint32_t threadNum, uint32_t notifyNumPerThread,
    OUT ThreadHandle threads[threadNum])"""
)
def thread_acquire(handle: int, engine: int, count: int, notifies: int) -> list[int]:
    if not member_of(CommEngine, engine).name.endswith("_TS"):
        raise EmuError("the engine must be COMM_ENGINE_CPU_TS or COMM_ENGINE_AICPU_TS", HcclCode.PARA)
    below(MAX_THREADS, count - 1, "threadNum - 1")
    with using(handle) as comm:
        return [_owned(handle).handle(hcomm.Thread(comm, notifies=notifies)) for _ in range(count)]


@res(
    """HcclResult HcclThreadAcquireWithStream(HcclComm comm, CommEngine engine, aclrtStream stream, uint32_t notifyNum,
    OUT ThreadHandle *thread)"""
)
def thread_acquire_with_stream(handle: int, engine: int, stream: int, notifies: int) -> int:
    member_of(CommEngine, engine)
    if not stream:
        raise null("stream")
    owned, wrapped = _owned(handle), runtime().queue(stream).stream
    for thing, known in owned.handles.items():  # operators ask again at every call
        if isinstance(thing, hcomm.Thread) and thing.stream is wrapped and len(thing.notifies) >= notifies:
            return known
    with using(handle) as comm:
        return owned.handle(hcomm.Thread(comm, wrapped, notifies=notifies))


@res(
    """HcclResult HcclThreadExportToCommEngine(HcclComm comm, uint32_t threadNum, const ThreadHandle threads[threadNum],
    CommEngine dstCommEngine, OUT ThreadHandle exportedThreads[threadNum])""",
    "The handles stay the same, since every engine can use them",
)
def thread_export_to_comm_engine(handle: int, threads: list[int], engine: int) -> list[int]:
    _owned(handle), member_of(CommEngine, engine)
    for thread in threads:
        runtime().get(thread, hcomm.Thread, "HCOMM thread")
    return threads


@res(
    "HcclResult HcclCommMemReg(HcclComm comm, const char *memTag, const CommMem *mem, OUT HcclMemHandle *memHandle)",
    "Host memory is refused",
)
def comm_mem_reg(handle: int, tag: str, memory: dict[str, int]) -> int:
    owned = _owned(handle)
    check_tag(tag)
    if memory.get("type", 0) == 1:
        raise NotEmulated("another process cannot open host memory")
    if tag in owned.registered or tag == _BUFFER_TAG or memory.get("type", 0) or not memory.get("size"):
        raise EmuError(
            f"it takes device memory of some size, and a tag that is new; {tag!r} may be in use", HcclCode.PARA
        )
    owned.registered[tag] = _Registered(
        tag, runtime().pointers.on_device("addr", memory.get("addr", 0), memory["size"])
    )
    return owned.handle(owned.registered[tag])


@res(
    """HcclResult HcclEngineCtxCreate(HcclComm comm, const char *ctxTag, CommEngine engine, uint64_t size,
    OUT void **ctx)"""
)
def engine_ctx_create(handle: int, tag: str, engine: int, size: int) -> int:
    owned, key = _owned(handle), (tag, member_of(CommEngine, engine))
    check_tag(tag)
    if key in owned.contexts or not size:
        raise EmuError(f"it takes a size above 0, and a tag that is new; {tag!r} may be in use", HcclCode.PARA)
    owned.contexts[key] = allocate(owned.device.internal_heap, size, "u1", f"engine context {tag[:100]}")
    return owned.address(owned.contexts[key])


def _context(handle: int, tag: str, engine: int) -> Buffer:
    context = _owned(handle).contexts.get((tag, engine))
    if context is None:
        raise Routine(f"there is no context {tag!r} for that engine", HcclCode.PARA)
    return context


@res(
    """HcclResult HcclEngineCtxGet(HcclComm comm, const char *ctxTag, CommEngine engine, OUT void **ctx,
    OUT uint64_t *size)"""
)
def engine_ctx_get(handle: int, tag: str, engine: int) -> tuple[int, int]:
    context = _context(handle, tag, engine)
    return address_of(context), context.nbytes


@res(
    """HcclResult HcclEngineCtxCopy(HcclComm comm, CommEngine engine, const char *ctxTag, const void *srcCtx,
    uint64_t size, uint64_t dstCtxOffset)"""
)
def engine_ctx_copy(handle: int, engine: int, tag: str, source: int, size: int, offset: int) -> None:
    context = _context(handle, tag, engine)
    if offset + size > context.nbytes:
        raise EmuError(f"{size} bytes at {offset} do not fit a context of {context.nbytes}", HcclCode.PARA)
    host.move(address_of(context) + offset, source, size)


@res("HcclResult HcclEngineCtxDestroy(HcclComm comm, const char *ctxTag, CommEngine engine)")
def engine_ctx_destroy(handle: int, tag: str, engine: int) -> None:
    owned, context = _owned(handle), _context(handle, tag, engine)
    del owned.contexts[tag, engine], owned.shown[context.region]
    runtime().pointers.remove(context.region)
    context.free()


@channel(
    """HcclResult HcclChannelAcquire(HcclComm comm, CommEngine engine, const HcclChannelDesc channelDescs[channelNum],
    uint32_t channelNum, OUT ChannelHandle channels[channelNum])""",
    "Any protocol joins any two ranks. The endpoints and the protocols' attributes have no effect",
)
def channel_acquire(handle: int, engine: int, descriptions: list[dict[str, Any]]) -> list[int]:
    if not descriptions:
        raise EmuError("channelNum must be above 0", HcclCode.PARA)
    requests = [_request(member_of(CommEngine, engine), each) for each in descriptions]
    with using(handle) as comm:
        return list(map(_owned(handle).handle, acquire(state_of(comm), requests)))


def _request(engine: CommEngine, description: dict[str, Any]) -> ChannelRequest:
    if description.get("header", {}).get("magicWord", _CHANNEL_MAGIC) != _CHANNEL_MAGIC:
        raise EmuError("a description was not set up with HcclChannelDescInit", HcclCode.PARA)
    handles = description.get("memHandles", 0)
    if isinstance(handles, int):
        handles = memoryview(host.read(handles, 8 * description.get("memHandleNum", 0))).cast("Q")
    registered = [runtime().get(each, _Registered, "memory handle") for each in handles]
    return ChannelRequest(
        description.get("remoteRank", -1), engine, member_of(CommProtocol, description.get("channelProtocol", 0)),
        description.get("notifyNum", 0), {each.tag: each.buffer for each in registered},
    )  # fmt: skip


@channel(
    "HcclResult HcclChannelGetHcclBuffer(HcclComm comm, ChannelHandle channel, OUT void **buffer, OUT uint64_t *size)"
)
def channel_get_hccl_buffer(handle: int, end: int) -> tuple[int, int]:
    buffer = runtime().get(end, hcomm.Channel, "channel").peer_buffer
    return _owned(handle).address(buffer), buffer.nbytes


@channel(
    """HcclResult HcclChannelGetRemoteMems(HcclComm comm, ChannelHandle channel, OUT uint32_t *memNum,
    OUT CommMem **remoteMems, OUT char ***memTags)""",
    _ANY_CHIP,
)
def channel_get_remote_mems(handle: int, end: int) -> tuple[int, int, int]:
    owned, made = _owned(handle), runtime().get(end, hcomm.Channel, "channel")
    buffers = {_BUFFER_TAG: made.peer_buffer, **made.peer_memory}
    rows = b"".join(_COMM_MEM.pack(0, owned.address(each), each.nbytes) for each in buffers.values())
    tags = (ctypes.c_char_p * len(buffers))(*map(os.fsencode, buffers))
    tables = owned.tables.setdefault(end, (ctypes.create_string_buffer(rows), tags))
    return len(buffers), ctypes.addressof(tables[0]), ctypes.addressof(tables[1])


@window(
    """HcclResult HcclCommSymWinRegister(HcclComm comm, void *addr, uint64_t size, OUT HcclCommSymWindow *winHandle,
    uint32_t flag)""",
    f"{_ANY_CHIP}, with any device memory",
)
def comm_sym_win_register(handle: int, address: int, size: int, flag: int) -> int:
    if flag != 1 or not size:
        raise EmuError("flag must be 1, and size above 0", HcclCode.PARA)
    owned, buffer = _owned(handle), runtime().pointers.on_device("addr", address, size)
    with using(handle) as comm:
        return owned.handle(_Window(hcomm.Window(comm, buffer), buffer, owned))


@window("HcclResult HcclCommSymWinDeregister(HcclCommSymWindow winHandle)")
def comm_sym_win_deregister(handle: int) -> None:
    known = runtime().get(handle, _Window, "window")
    runtime().remove(known.owned.handles.pop(known))
    for buffer in known.made.buffers:
        if buffer is not known.own and known.owned.shown.pop(buffer.region, None) is not None:
            runtime().pointers.remove(buffer.region)


@window(
    """HcclResult HcclCommSymWinGet(HcclComm comm, void *ptr, size_t size, OUT HcclCommSymWindow *winHandle,
    OUT size_t *offset)"""
)
def comm_sym_win_get(handle: int, address: int, size: int) -> tuple[int, int]:
    for thing, known in _owned(handle).handles.items():
        if isinstance(thing, _Window) and 0 <= (offset := address - address_of(thing.own)) < thing.own.nbytes:
            if offset + size > thing.own.nbytes:
                raise EmuError(f"{size} bytes at {offset} do not fit a window of {thing.own.nbytes}", HcclCode.PARA)
            return known, offset
    return 0, 0


@window(
    "HcclResult HcclSymWinGetPeerPointer(HcclCommSymWindow winHandle, size_t offset, uint32_t peerRank, OUT void **ptr)"
)
def sym_win_get_peer_pointer(handle: int, offset: int, peer: int) -> int:
    known = runtime().get(handle, _Window, "window")
    buffer = known.made.peer(peer)
    base = address_of(buffer) if buffer is known.own else known.owned.address(buffer)
    return base + below(buffer.nbytes, offset, "the offset")
