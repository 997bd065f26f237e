"""RDMA: work requests are posted on a queue pair, and move when a stream rings the doorbell for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from emu.core.device_context import DeviceContext, Handle
from emu.errors import AclCode, EmuError
from emu.evidence.sync_trace import READ, WRITE, SyncTrace
from emu.job.task_types import TaskType
from emu.memory import buffer
from emu.memory.buffer import Buffer
from emu.stream.tasks import Task

if TYPE_CHECKING:
    from emu.stream.executor import StreamExecutor

MAX_QUEUE_PAIRS = 32
MAX_WQES = 128
MAX_MESSAGE_BYTES = 50 << 20


class WorkRequest(Handle):
    """A posted WQE. Nothing moves until it is given to ``Stream.rdma_send``."""

    def __init__(self, pair: QueuePair, index: int, dst: Buffer, src: Buffer) -> None:
        self._pair, self._index, self._dst, self._src = pair, index, dst, src
        self._sent = False

    @property
    def index(self) -> int:
        """Its place in the queue pair."""
        return self._index


class QueuePair(Handle):
    """A link from this device to one peer: the device whose memory the first request names."""

    def __init__(self, device_context: DeviceContext, on_destroy: Callable[[QueuePair], None]) -> None:
        self.device_context = device_context
        self._on_destroy = on_destroy
        self._peer: tuple[int, int, int] | None = None
        self._posted: set[int] = set()
        self._lock = threading.Lock()
        self._destroyed = False

    def post_write(self, remote: Buffer, local: Buffer) -> WorkRequest:
        """Post a copy from ``local`` to the peer's ``remote``."""
        return self._post("write", remote, local, local=local, remote=remote)

    def post_read(self, local: Buffer, remote: Buffer) -> WorkRequest:
        """Post a copy from the peer's ``remote`` to ``local``."""
        return self._post("read", local, remote, local=local, remote=remote)

    def destroy(self) -> None:
        """Requests that a stream already has still run."""
        self._check()
        self._destroyed = True
        self._on_destroy(self)

    def _post(self, verb: str, dst: Buffer, src: Buffer, *, local: Buffer, remote: Buffer) -> WorkRequest:
        self._check()
        buffer.check_pair(verb, dst, src)
        here = (
            self.device_context.rank_context.job.id,
            self.device_context.rank_context.rank,
            self.device_context.device,
        )
        if local.region.owner != here:
            raise EmuError(f"the local side of an RDMA {verb} must be on device {here[2]}; the destination comes first")
        if src.nbytes > MAX_MESSAGE_BYTES:
            raise EmuError(f"an RDMA message is at most {MAX_MESSAGE_BYTES >> 20} MiB, not {src.nbytes} bytes")
        with self._lock:
            peer = remote.region.owner
            if self._peer not in (None, peer):
                assert self._peer
                raise EmuError(
                    f"this queue pair leads to rank {self._peer[1]}, device {self._peer[2]}, "
                    f"but that memory is on rank {peer[1]}, device {peer[2]}"
                )
            index = next((index for index in range(MAX_WQES) if index not in self._posted), None)
            if index is None:
                raise EmuError(
                    f"all {MAX_WQES} WQEs of this queue pair are posted; one is free again once its rdma_send has run",
                    AclCode.MEMORY_ALLOCATION,
                )
            self._peer = peer
            self._posted.add(index)
        return WorkRequest(self, index, dst, src)

    def _check(self) -> None:
        self.device_context.rank_context.check()
        if self._destroyed:
            raise EmuError("the queue pair was destroyed", AclCode.INVALID_HANDLE)


class RdmaSend(Task):
    """The doorbell. The data has arrived when the task is done."""

    type = TaskType.RDMA_SEND
    moves_data = True

    def __init__(self, request: WorkRequest, device_context: DeviceContext) -> None:
        if not isinstance(request, WorkRequest):
            raise EmuError(f"rdma_send takes what post_write() or post_read() returned, not {type(request).__name__}")
        request._pair._check()
        if request._pair.device_context is not device_context:
            message = (
                f"the queue pair is on device {request._pair.device_context.device}, "
                f"the stream on device {device_context.device}"
            )
            raise EmuError(message, AclCode.STREAM_CONTEXT)
        self._request, self.nbytes = request, request._src.nbytes

    def accept(self, executor: StreamExecutor) -> None:
        if self._request._sent:
            raise EmuError(f"WQE {self._request.index} was already sent; post a new one")
        self._request._sent = True

    def run(self, executor: StreamExecutor) -> None:
        try:
            buffer.copy(self._request._dst, self._request._src)
        finally:
            self.discard()

    def before(self, sync_trace: SyncTrace) -> None:
        sync_trace.access(
            self.site,
            "an RDMA send",
            (self._request._src.trace_range(READ), self._request._dst.trace_range(WRITE)),
        )

    def discard(self) -> None:
        self._request._pair._posted.discard(self._request.index)
