"""Launching a kernel of the program's own on every rank of a communicator."""

import math
import threading
import weakref
from collections.abc import Mapping
from numbers import Integral

from emu.aiv.arguments import MAX_BLOCKS, TAGS, AlgArgs, ExtraArgs, OpArgs
from emu.aiv.buffers import AivBuffers
from emu.aiv.launch import Kernel, Launch
from emu.comm.state import HasCommState, state_of
from emu.core.device_context import Handle
from emu.core.safepoints import api_call
from emu.errors import EmuError, HcclCode
from emu.job.settings import check_timeout
from emu.memory.buffer import check_buffer
from emu.stream.options import checked_attributes
from emu.stream.stream import Stream
from emu.stream.submit import submit


class Workspace(Handle):
    """Making one blocks until every rank of the communicator has. It lasts until that is destroyed.

    Any thread may launch on it.
    """

    @api_call
    def __init__(self, comm: HasCommState) -> None:
        self.comm_state = comm_state = state_of(comm)
        self._buffers = AivBuffers(comm_state, confirms=True)
        self._buffers.connect()
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()  # that have had a launch
        self._lock = threading.Lock()
        comm_state.at_end(first=self._finish)

    @api_call
    def launch(
        self,
        kernel: Kernel,
        blocks: int,
        op: OpArgs | None = None,
        alg: AlgArgs | None = None,
        extra: ExtraArgs | None = None,
        *,
        stream: Stream | None = None,
        tag: int | None = None,
        attributes: Mapping[str, float] | None = None,
    ) -> None:
        """Enqueue ``kernel(core)`` for each block. A ``tag`` stands in for the counter's, and clears nothing."""
        comm_state = self.comm_state
        op = op or OpArgs()
        alg = alg or AlgArgs()
        extra = extra or ExtraArgs()
        comm_state.check()
        stream = comm_state.stream(stream)
        attributes = checked_attributes(attributes)
        site = stream.begin_call()
        if not (isinstance(op, OpArgs) and isinstance(alg, AlgArgs) and isinstance(extra, ExtraArgs)):
            raise EmuError("after the blocks, launch() takes an OpArgs, an AlgArgs and an ExtraArgs", HcclCode.PARA)
        _check_range("blocks", blocks, MAX_BLOCKS)
        if tag is not None:
            _check_range("tag", tag, TAGS)
        for memory in (op.input, op.output):
            if memory is not None:
                check_buffer("OpArgs", memory)
        check_timeout(alg.exec_timeout, math.inf)
        alg = alg._replace(exec_timeout=attributes.get("timeout") or alg.exec_timeout)
        launch = Launch(
            site,
            self._buffers,
            kernel,
            stream.name_of(kernel),
            int(blocks),
            op,
            alg,
            extra,
            tag=None if tag is None else int(tag),
            attributes=attributes,
        )
        with self._lock:
            self._streams.add(stream)
        submit(stream.executor, launch)

    def _finish(self) -> None:
        with self._lock:
            streams = list(self._streams)
        for stream in streams:
            stream.executor.drain()


def _check_range(name: str, value: int, most: int) -> None:
    if not (isinstance(value, Integral) and 1 <= value <= most):
        raise EmuError(f"{name} must be from 1 to {most}, not {value!r:.60}", HcclCode.PARA)
