"""Collectives, sends and receives: from pointers and counts to the communicator's buffers."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from emu.acl.calls.communicators import using
from emu.acl.calls.groups import DeferredTransfer, run_or_defer
from emu.acl.declarations import hccl, hccl_comm
from emu.acl.failures import NotEmulated, null
from emu.acl.state import runtime
from emu.collective.arguments import bad
from emu.collective.communicator import Communicator
from emu.collective.rules import DTYPES, OPS
from emu.errors import EmuError, HcclCode
from emu.memory import host
from emu.memory.buffer import Buffer, allocate
from emu.memory.dtypes import as_dtype

Counts = int | Sequence[int] | None  # the address of 64-bit numbers; from Python, also a list
_MAX_COUNT = 0x7FFFFFFFF
_INT128, _HIF8 = 12, 14
_END = "HcclComm comm, aclrtStream stream"


@functools.cache
def dtype_of(number: int) -> np.dtype[Any]:
    if number in (_INT128, _HIF8):
        raise NotEmulated("INT128 and HIF8 data")
    if not (0 <= number < len(DTYPES) and DTYPES[number]):
        raise EmuError(f"{number} is not an HcclDataType (EI0003)", HcclCode.NOT_SUPPORT)
    return as_dtype(DTYPES[number])


def op_of(number: int) -> str:
    if not 0 <= number < len(OPS):
        raise EmuError(f"{number} is not an HcclReduceOp (EI0003)", HcclCode.NOT_SUPPORT)
    return OPS[number]


class _Call:
    def __init__(self, comm: Communicator, handle: int) -> None:
        self._state = state = runtime()
        self.comm, self.size, self.rank = comm, comm.size, comm.rank
        self.stream = state.stream(handle)

    def buffer(self, argument: str, address: int, count: int, dtype: int) -> Buffer:
        if count and not address:
            raise null(argument)
        if count > _MAX_COUNT * self.size:
            raise bad(f"a count is at most {_MAX_COUNT:#x}")
        if not count:
            return allocate(self.comm.checked_state().device.internal_heap, 0, dtype_of(dtype), "")
        return self._state.pointers.on_device(argument, address, count, dtype_of(dtype))

    def blocks(self, argument: str, address: int, counts: list[int], displs: list[int], dtype: int) -> Buffer:
        end = max((start + count for start, count in zip(displs, counts, strict=True) if count), default=0)
        return self.buffer(argument, address, end, dtype)

    def numbers(self, argument: str, given: Counts, rows: int = 1) -> list[int]:
        if given is None or (isinstance(given, int) and not given):
            raise null(argument)
        if isinstance(given, int):
            return memoryview(host.read(given, 8 * self.size * rows)).cast("Q").tolist()
        listed = list(map(operator.index, np.ravel(np.asarray(given, object))))
        if len(listed) != self.size * rows or min(listed) < 0:
            raise bad(f"{argument} must be {self.size * rows} whole numbers from 0")
        return listed

    def submit(self, operation: Callable[..., None], *arguments: object) -> None:
        run_or_defer("collective", functools.partial(operation, *arguments, stream=self.stream))


@contextlib.contextmanager
def _call(comm: int, stream: int) -> Iterator[_Call]:
    if not stream:
        raise null("stream")
    with using(comm) as made:
        yield _Call(made, stream)


def _same(send_type: int, recv_type: int) -> int:
    if send_type != recv_type:
        raise bad("sendType and recvType must be equal")
    return send_type


@hccl(
    f"""HcclResult HcclAllReduce(void *sendBuf, void *recvBuf, uint64_t count, HcclDataType dataType, HcclReduceOp op,
    {_END})"""
)
def all_reduce(send: int, recv: int, count: int, dtype: int, op: int, comm: int, stream: int) -> None:
    if count:
        with _call(comm, stream) as c:
            buffers = c.buffer("sendBuf", send, count, dtype), c.buffer("recvBuf", recv, count, dtype)
            c.submit(c.comm.all_reduce, *buffers, op_of(op))


@hccl(
    f"""HcclResult HcclReduce(void *sendBuf, void *recvBuf, uint64_t count, HcclDataType dataType, HcclReduceOp op,
    uint32_t root, {_END})"""
)
def reduce(send: int, recv: int, count: int, dtype: int, op: int, root: int, comm: int, stream: int) -> None:
    if count:
        with _call(comm, stream) as c:
            result = c.buffer("recvBuf", recv, count, dtype) if c.rank == root else None
            c.submit(c.comm.reduce, c.buffer("sendBuf", send, count, dtype), result, op_of(op), root)


@hccl(f"HcclResult HcclBroadcast(void *buf, uint64_t count, HcclDataType dataType, uint32_t root, {_END})")
def broadcast(address: int, count: int, dtype: int, root: int, comm: int, stream: int) -> None:
    if count:
        with _call(comm, stream) as c:
            c.submit(c.comm.broadcast, c.buffer("buf", address, count, dtype), root)


@hccl(f"HcclResult HcclAllGather(void *sendBuf, void *recvBuf, uint64_t sendCount, HcclDataType dataType, {_END})")
def all_gather(send: int, recv: int, count: int, dtype: int, comm: int, stream: int) -> None:
    if count:
        with _call(comm, stream) as c:
            buffers = c.buffer("sendBuf", send, count, dtype), c.buffer("recvBuf", recv, count * c.size, dtype)
            c.submit(c.comm.all_gather, *buffers)


@hccl(
    f"""HcclResult HcclAllGatherV(void *sendBuf, uint64_t sendCount, void *recvBuf, const void *recvCounts,
    const void *recvDispls, HcclDataType dataType, {_END})"""
)
def all_gather_v(
    send: int, count: int, recv: int, counts: Counts, displs: Counts, dtype: int, comm: int, stream: int
) -> None:
    with _call(comm, stream) as c:
        layout = c.numbers("recvCounts", counts), c.numbers("recvDispls", displs)
        buffers = c.buffer("sendBuf", send, count, dtype), c.blocks("recvBuf", recv, *layout, dtype)
        c.submit(c.comm.all_gather_v, *buffers, *layout)


@hccl(
    f"""HcclResult HcclReduceScatter(void *sendBuf, void *recvBuf, uint64_t recvCount, HcclDataType dataType,
    HcclReduceOp op, {_END})"""
)
def reduce_scatter(send: int, recv: int, count: int, dtype: int, op: int, comm: int, stream: int) -> None:
    if count:
        with _call(comm, stream) as c:
            buffers = c.buffer("sendBuf", send, count * c.size, dtype), c.buffer("recvBuf", recv, count, dtype)
            c.submit(c.comm.reduce_scatter, *buffers, op_of(op))


@hccl(
    f"""HcclResult HcclReduceScatterV(void *sendBuf, const void *sendCounts, const void *sendDispls, void *recvBuf,
    uint64_t recvCount, HcclDataType dataType, HcclReduceOp op, {_END})"""
)
def reduce_scatter_v(
    send: int, counts: Counts, displs: Counts, recv: int, count: int, dtype: int, op: int, comm: int, stream: int
) -> None:
    with _call(comm, stream) as c:
        layout = c.numbers("sendCounts", counts), c.numbers("sendDispls", displs)
        buffers = c.blocks("sendBuf", send, *layout, dtype), c.buffer("recvBuf", recv, count, dtype)
        c.submit(c.comm.reduce_scatter_v, *buffers, *layout, op_of(op))


@hccl(
    f"""HcclResult HcclScatter(void *sendBuf, void *recvBuf, uint64_t recvCount, HcclDataType dataType, uint32_t root,
    {_END})"""
)
def scatter(send: int, recv: int, count: int, dtype: int, root: int, comm: int, stream: int) -> None:
    if count:
        with _call(comm, stream) as c:
            whole = c.buffer("sendBuf", send, count * c.size, dtype) if c.rank == root else None
            c.submit(c.comm.scatter, whole, c.buffer("recvBuf", recv, count, dtype), root)


@hccl(
    f"""HcclResult HcclAlltoAll(const void *sendBuf, uint64_t sendCount, HcclDataType sendType, const void *recvBuf,
    uint64_t recvCount, HcclDataType recvType, {_END})"""
)
def all_to_all(
    send: int, count: int, dtype: int, recv: int, recv_count: int, recv_type: int, comm: int, stream: int
) -> None:
    if count or recv_count:
        with _call(comm, stream) as c:
            if count != recv_count:
                raise bad("sendCount and recvCount must be equal")
            shape = (count * c.size, _same(dtype, recv_type))
            c.submit(c.comm.all_to_all, c.buffer("sendBuf", send, *shape), c.buffer("recvBuf", recv, *shape))


@hccl(
    f"""HcclResult HcclAlltoAllV(const void *sendBuf, const void *sendCounts, const void *sdispls,
    HcclDataType sendType, const void *recvBuf, const void *recvCounts, const void *rdispls, HcclDataType recvType,
    {_END})""",
    "The two types must be equal",
)
def all_to_all_v(
    send: int, send_counts: Counts, send_displs: Counts, dtype: int, recv: int, recv_counts: Counts,
    recv_displs: Counts, recv_type: int, comm: int, stream: int,
) -> None:  # fmt: skip
    with _call(comm, stream) as c:
        sent = c.numbers("sendCounts", send_counts), c.numbers("sdispls", send_displs)
        wanted = c.numbers("recvCounts", recv_counts), c.numbers("rdispls", recv_displs)
        buffers = c.blocks("sendBuf", send, *sent, _same(dtype, recv_type)), c.blocks("recvBuf", recv, *wanted, dtype)
        c.submit(c.comm.all_to_all_v, *buffers, sent[0], wanted[0], sent[1], wanted[1])


@hccl(
    f"""HcclResult HcclAlltoAllVC(const void *sendBuf, const void *sendCountMatrix, HcclDataType sendType,
    const void *recvBuf, HcclDataType recvType, {_END})""",
    "The two types must be equal",
)
def all_to_all_vc(send: int, counts: Counts, dtype: int, recv: int, recv_type: int, comm: int, stream: int) -> None:
    with _call(comm, stream) as c:
        matrix = c.numbers("sendCountMatrix", counts, c.size)
        sent, wanted = sum(matrix[c.rank * c.size :][: c.size]), sum(matrix[c.rank :: c.size])
        buffers = c.buffer("sendBuf", send, sent, _same(dtype, recv_type)), c.buffer("recvBuf", recv, wanted, dtype)
        c.submit(c.comm.all_to_all_vc, *buffers, matrix)


@hccl_comm(f"HcclResult HcclBarrier({_END})")
def barrier(comm: int, stream: int) -> None:
    with _call(comm, stream) as c:
        c.submit(c.comm.barrier)


def _transfer(verb: str, address: int, count: int, dtype: int, peer: int, comm: int, stream: int) -> None:
    if count:
        with _call(comm, stream) as c:
            item = (verb, c.buffer(f"{verb}Buf", address, count, dtype), peer)
            run_or_defer("send or receive", DeferredTransfer(c.comm, c.stream, item))


@hccl(f"HcclResult HcclSend(void *sendBuf, uint64_t count, HcclDataType dataType, uint32_t destRank, {_END})")
def send(address: int, count: int, dtype: int, peer: int, comm: int, stream: int) -> None:
    _transfer("send", address, count, dtype, peer, comm, stream)


@hccl(f"HcclResult HcclRecv(void *recvBuf, uint64_t count, HcclDataType dataType, uint32_t srcRank, {_END})")
def recv(address: int, count: int, dtype: int, peer: int, comm: int, stream: int) -> None:
    _transfer("recv", address, count, dtype, peer, comm, stream)


@hccl(
    f"HcclResult HcclBatchSendRecv(HcclSendRecvItem sendRecvInfo[itemNum], uint32_t itemNum, {_END})",
    "Items for one peer pair in list order on every chip",
)
def batch_send_recv(items: list[dict[str, int]], comm: int, stream: int) -> None:
    if items:
        with _call(comm, stream) as c:
            batch = []
            for item in items:
                kind, address, count, dtype, peer = (
                    item.get(key, 0) for key in ("sendRecvType", "buf", "count", "dataType", "remoteRank")
                )
                if kind not in (0, 1):
                    raise bad(f"sendRecvType must be HCCL_SEND or HCCL_RECV, not {kind}")
                batch.append((("send", "recv")[kind], c.buffer("an item's buf", address, count, dtype), peer))
            c.submit(c.comm.batch_send_recv, batch)
