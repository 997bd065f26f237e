"""Every rank's data and flag buffers, the tag counter, and launching."""

import math
import threading
from collections.abc import Mapping, Sequence
from numbers import Integral

from emu.aiv.arguments import MAX_BLOCKS, MAX_TIMEOUT, TAGS, AlgArgs, ExtraArgs, OpArgs, ResourceArgs, TopoArgs
from emu.aiv.core import Core
from emu.aiv.launch import Kernel, Launch
from emu.comm.handle_exchange import HandleExchange
from emu.comm.state import CommState, HasCommState, state_of
from emu.core.device_context import Handle
from emu.errors import EmuError, HcclCode
from emu.evidence import roster
from emu.evidence.conditions import Until
from emu.evidence.sync_trace import WRITE
from emu.job.settings import check_timeout
from emu.memory.buffer import Buffer, check_buffer
from emu.stream.options import checked_attributes
from emu.stream.stream import Stream
from emu.topology.model import DEV_TYPES

MAX_RANKS = 64
DATA_BYTES, FLAG_BYTES = 36 << 20, 4 << 20
_CLEARED_FLAGS, _BARRIER_FLAGS_AT = (1 << 20) // 32, (2 << 20) // 32


class AivBuffers:
    """Making them does not block. The peers' are opened by the first ``connect``."""

    def __init__(self, comm_state: CommState) -> None:
        if comm_state.size > MAX_RANKS:
            raise EmuError(f"AIV kernels run on at most {MAX_RANKS} ranks, not {comm_state.size}", HcclCode.NOT_SUPPORT)
        self.comm_state, self._tag = comm_state, 1
        self.lock = threading.RLock()  # taking a tag and enqueueing are one step
        self._connecting = threading.Lock()
        rank = comm_state.job_rank(comm_state.index)
        flags = comm_state.shared_buffer(f"rank {rank}'s AIV flags", FLAG_BYTES).view("i4")
        self._own = comm_state.shared_buffer(f"rank {rank}'s AIV data", DATA_BYTES), flags
        if sync_trace := comm_state.rank_context.sync_trace:  # they start as zeros
            sync_trace.access(comm_state.rank_context.strings.caller(), "its allocation", [flags.trace_range(WRITE)])
        keys = [each.export() for each in self._own]
        peers = [peer for peer in range(comm_state.size) if peer != comm_state.index]
        self._offer = HandleExchange(comm_state, "make an AIV workspace", dict.fromkeys(peers, keys))
        self._data: list[Buffer] = []
        self._flags: list[Buffer] = []
        self._job_ranks: list[int | None] = []
        comm_state.at_end(self._offer.discard)

    def connect(self, *, settles: bool = False) -> Sequence[int | None]:
        """Returns each member's rank in this job. Without ``settles``, the first launch's meeting must follow."""
        comm_state, pairs = self.comm_state, {self.comm_state.index: list(self._own)}

        def take(peer: int, keys: list[str]) -> None:
            pairs[peer] = list(map(comm_state.open, keys))

        with self._connecting:
            if not self._data:
                if settles:
                    self._offer.settle(take)
                for answer in self._offer.answers():
                    take(*answer)
                self._data[:], self._flags[:] = zip(*(pairs[rank] for rank in range(comm_state.size)), strict=True)
                places = map(roster.unpack_who, comm_state.roster.column(roster.WHO))
                self._job_ranks = [rank if job == comm_state.rank_context.job.id else None for job, rank in places]
        return self._job_ranks

    def task(
        self, kernel: Kernel, name: str, blocks: int, op: OpArgs, alg: AlgArgs, extra: ExtraArgs, *,
        tag: int | None = None, is_built_in: bool = False,
    ) -> Launch:  # fmt: skip
        """Without a ``tag``, it has the next; ``advance`` takes that once the task is enqueued."""
        comm_state = self.comm_state
        placement, placements = comm_state.topology.placements[comm_state.index], comm_state.topology.placements
        servers = sorted({each.server for each in placements})
        topo = TopoArgs(
            comm_state.index,
            comm_state.size,
            placement.device,
            servers.index(placement.server),
            len(servers),
            DEV_TYPES[comm_state.soc],
            comm_state.name,
        )
        resource = ResourceArgs(comm_state.name, self._data, self._flags, DATA_BYTES, blocks, tag or self._tag)
        timeout = min(check_timeout(alg.exec_timeout, comm_state.config.exec_timeout) or MAX_TIMEOUT, MAX_TIMEOUT)
        if comm_state.rank_context.job.settings.timeouts_suspended:
            timeout = math.inf
        clear = _clear if tag is None and self._tag == 1 else None
        launch = Launch(kernel, clear, self.connect, op, topo, resource, alg, extra, timeout, is_built_in)
        launch.name = comm_state.rank_context.strings.intern(name)
        return launch

    def advance(self) -> None:
        self._tag = self._tag % TAGS + 1


def _clear(core: Core) -> None:
    """As the tags start over, no flag may still hold one from the last time round."""
    _meet(core, 0)
    flags = core.resource.buffers_out[core.rank][: 8 * _CLEARED_FLAGS]
    core.trace_access("MTE3", core.begin_instruction(), "the clearing of the flags", [flags.trace_range(WRITE)])
    flags.checked_array().fill(0)
    core.barrier()
    _meet(core, 1)


def _meet(core: Core, step: int) -> None:
    first = _BARRIER_FLAGS_AT + core.size * step
    for peer in range(core.size):
        core.set_signal(core.flag(peer, first + core.rank), 1)
    for peer in range(core.size):
        core.wait_for_flag(
            core.flag(core.rank, first + peer), Until.EQUAL, 1, peer, "the barrier that starts a launch of tag 1"
        )
        core.set_signal(core.flag(core.rank, first + peer), 0)
    core.barrier()


class Workspace(Handle):
    """Making one blocks until every rank of the communicator has. It lasts until that is destroyed."""

    def __init__(self, comm: HasCommState) -> None:
        self.comm_state = comm_state = state_of(comm)
        self._buffers = AivBuffers(comm_state)
        self._buffers.connect(settles=True)
        self._streams: set[Stream] = set()
        comm_state.at_end(first=self._finish)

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
        comm_state, op, alg, extra = self.comm_state, op or OpArgs(), alg or AlgArgs(), extra or ExtraArgs()
        comm_state.check()
        stream, attributes = comm_state.stream(stream), checked_attributes(attributes)
        site = stream._enter()
        if not (isinstance(op, OpArgs) and isinstance(alg, AlgArgs) and isinstance(extra, ExtraArgs)):
            raise EmuError("after the blocks, launch() takes an OpArgs, an AlgArgs and an ExtraArgs", HcclCode.PARA)
        for name, value, most in (("blocks", blocks, MAX_BLOCKS), ("tag", 1 if tag is None else tag, TAGS)):
            if not (isinstance(value, Integral) and 1 <= value <= most):
                raise EmuError(f"{name} must be from 1 to {most}, not {value!r:.60}", HcclCode.PARA)
        for memory in (op.input, op.output):
            if memory is not None:
                check_buffer("OpArgs", memory)
        alg = alg._replace(exec_timeout=attributes.get("timeout") or alg.exec_timeout)
        with self._buffers.lock:
            name = comm_state.rank_context.strings.text(stream.name_of(kernel))
            task = self._buffers.task(kernel, name, int(blocks), op, alg, extra, tag=tag)
            task.trace_args = comm_state.rank_context.strings.intern_json(
                blocks=int(blocks), tag=int(task.resource.aiv_tag), **attributes
            )
            stream.executor.push(task, site)
            self._streams = {each for each in self._streams if not each.executor.closed} | {stream}
            if tag is None:
                self._buffers.advance()

    def _finish(self) -> None:
        for stream in self._streams:
            stream.executor.drain()
