"""Every rank's data and flag buffers, and the tag counter."""

import threading
from collections.abc import Sequence

from emu.aiv.arguments import TAGS, ResourceArgs, TopoArgs
from emu.comm.handle_exchange import HandleExchange
from emu.comm.state import CommState
from emu.errors import EmuError, HcclCode
from emu.evidence import roster
from emu.evidence.sync_trace import WRITE
from emu.memory.buffer import Buffer
from emu.topology.model import DEV_TYPES

MAX_RANKS = 64
DATA_BYTES, FLAG_BYTES = 36 << 20, 4 << 20


class AivBuffers:
    """Making them does not block. The peers' are opened by the first ``connect``."""

    def __init__(self, comm_state: CommState) -> None:
        if comm_state.size > MAX_RANKS:
            raise EmuError(f"AIV kernels run on at most {MAX_RANKS} ranks, not {comm_state.size}", HcclCode.NOT_SUPPORT)
        self.comm_state, self._tag = comm_state, 1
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

    def take_tag(self) -> int:
        """Under the rank's submit lock."""
        tag = self._tag
        self._tag = tag % TAGS + 1
        return tag

    def topo_args(self) -> TopoArgs:
        comm_state = self.comm_state
        placements = comm_state.topology.placements
        own = placements[comm_state.index]
        servers = sorted({each.server for each in placements})
        return TopoArgs(
            rank=comm_state.index,
            rank_size=comm_state.size,
            dev_id=own.device,
            server_id=servers.index(own.server),
            server_num=len(servers),
            dev_type=DEV_TYPES[comm_state.soc],
            identify=comm_state.name,
        )

    def resource_args(self, blocks: int, tag: int) -> ResourceArgs:
        return ResourceArgs(self.comm_state.name, self._data, self._flags, DATA_BYTES, blocks, tag)
