"""RDMA: work requests are posted on a queue pair, and move when a stream rings the doorbell for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from emu.core.device_context import Handle, Place
from emu.errors import Code, EmuError
from emu.evidence.sync_trace import ACCESS, READ, WRITE, Journal
from emu.job.task_types import TaskType
from emu.memory import buffer
from emu.memory.buffer import Buffer
from emu.stream.tasks import Task

if TYPE_CHECKING:
    from emu.stream.executor import Engine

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

    def __init__(self, place: Place, on_destroy: Callable[[QueuePair], None]) -> None:
        self._place = place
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
        here = (self._place.member.job.id, self._place.member.rank, self._place.device)
        if local._region.owner != here:
            raise EmuError(f"the local side of an RDMA {verb} must be on device {here[2]}; the destination comes first")
        if src.nbytes > MAX_MESSAGE_BYTES:
            raise EmuError(f"an RDMA message is at most {MAX_MESSAGE_BYTES >> 20} MiB, not {src.nbytes} bytes")
        with self._lock:
            peer = remote._region.owner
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
                    Code.MEMORY_ALLOCATION,
                )
            self._peer = peer
            self._posted.add(index)
        return WorkRequest(self, index, dst, src)

    def _check(self) -> None:
        self._place.member.check()
        if self._destroyed:
            raise EmuError("the queue pair was destroyed", Code.INVALID_HANDLE)


class RdmaSend(Task):
    """The doorbell. The data has arrived when the task is done."""

    type = TaskType.RDMA_SEND
    moves_data = True

    def __init__(self, request: WorkRequest, place: Place) -> None:
        if not isinstance(request, WorkRequest):
            raise EmuError(f"rdma_send takes what post_write() or post_read() returned, not {type(request).__name__}")
        request._pair._check()
        if request._pair._place is not place:
            message = f"the queue pair is on device {request._pair._place.device}, the stream on device {place.device}"
            raise EmuError(message, Code.STREAM_CONTEXT)
        self._request, self.nbytes = request, request._src.nbytes

    def accept(self, engine: Engine) -> None:
        if self._request._sent:
            raise EmuError(f"WQE {self._request.index} was already sent; post a new one")
        self._request._sent = True

    def run(self, engine: Engine) -> None:
        try:
            buffer.copy(self._request._dst, self._request._src)
        finally:
            self.discard()

    def before(self, journal: Journal) -> None:
        journal.add(
            ACCESS, self.site, "an RDMA send", (self._request._src._range(READ), self._request._dst._range(WRITE))
        )

    def discard(self) -> None:
        self._request._pair._posted.discard(self._request.index)
