"""``HCCL_OP_EXPANSION_MODE=AIV``: turning a call into a kernel's launch."""

from emu.aiv.arguments import AlgArgs, ExtraArgs, OpArgs
from emu.aiv.buffers import AivBuffers
from emu.aiv.launch import Launch
from emu.collective.aiv_choice import Setting, choose, unfit
from emu.collective.aiv_kernels import KERNELS
from emu.collective.calls import CollectiveCall
from emu.collective.rules import DTYPES, NO_OP, OPS
from emu.collective.staged import Guarded, Step
from emu.comm.state import CommState
from emu.errors import EmuError, HcclCode
from emu.memory.buffer import Buffer


class AivAlgorithm:
    """Owns the buffers of the built-in kernels. It is made once the members' devices are known; any thread may plan."""

    def __init__(self, comm_state: CommState) -> None:
        self.comm_state = comm_state
        self._setting = Setting(
            soc=comm_state.soc,
            ranks=comm_state.size,
            is_one_mesh=comm_state.topology.attributes(comm_state.index)["isSingleMeshAggregation"],
            buffer_bytes=comm_state.config.buffer_bytes,
            deterministic=comm_state.config.deterministic,
            only=comm_state.config.expansion == "AIV_ONLY",
        )
        self.buffers = None if unfit(self._setting) else AivBuffers(comm_state)

    def plan(self, call: CollectiveCall, send: Buffer | None, recv: Buffer | None) -> tuple[list[Step] | None, int]:
        """The launch, unless the call falls back to another algorithm; and what a trace is to say of that."""
        strings = self.comm_state.rank_context.strings
        some = recv if send is None else send
        op = None if call.op == NO_OP else OPS[call.op]
        nbytes = 0 if call.vectors or some is None else call.count_ * some.dtype.itemsize
        choice = choose(self._setting, call.operation, nbytes, DTYPES[call.dtype], op)
        if isinstance(choice, str):
            if self._setting.only and call.operation != "barrier":
                raise EmuError(f"the communicator is for AIV only, but {choice}", HcclCode.NOT_SUPPORT)
            return None, strings.intern_json(aiv=f"not used: {choice}")
        assert self.buffers
        launch = Launch(
            call.site,
            self.buffers,
            KERNELS[call.operation],
            strings.intern(f"{call.operation} {choice.variant}"),
            choice.blocks,
            OpArgs(send, recv, call.count_, op or "sum", call.root, call.operation),
            AlgArgs(is_small_count=choice.variant.endswith("small")),
            ExtraArgs(*call.vectors or ()),
            nbytes=nbytes,
            is_built_in=True,
        )
        return [Step(Guarded(call.site, launch, self.comm_state))], strings.intern_json(aiv=choice.variant)
