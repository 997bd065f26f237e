"""``HCCL_OP_EXPANSION_MODE=AIV``: turning a call into a kernel's launch."""

from emu.aiv.arguments import AlgArgs, ExtraArgs, OpArgs
from emu.aiv.workspace import Buffers
from emu.collective.aiv_choice import Setting, choose, unfit
from emu.collective.aiv_kernels import KERNELS
from emu.collective.calls import Call
from emu.collective.rules import DTYPES, NO_OP, OPS
from emu.collective.staged import Guarded
from emu.comm.state import Group
from emu.errors import EmuError, HcclCode
from emu.memory.buffer import Buffer
from emu.stream.tasks import Task


class Vectored:
    """Made once the members' places are known."""

    def __init__(self, group: Group) -> None:
        self._group, config = group, group.config
        is_one_mesh = group.topology.attributes(group.index)["isSingleMeshAggregation"]
        self._setting = Setting(
            group.soc,
            group.size,
            is_one_mesh,
            config.buffer_bytes,
            config.deterministic,
            config.expansion == "AIV_ONLY",
        )
        self.buffers = None if unfit(self._setting) else Buffers(group)

    def prepare(self, call: Call, send: Buffer | None, recv: Buffer | None) -> tuple[Task | None, int]:
        """The launch, unless the call falls back; and what a trace is to say of that."""
        texts, some = self._group.member.texts, recv if send is None else send
        op = None if call.op == NO_OP else OPS[call.op]
        nbytes = 0 if call.vectors or some is None else call.count_ * some.dtype.itemsize
        choice = choose(self._setting, call.operation, nbytes, DTYPES[call.dtype], op)
        if isinstance(choice, str):
            if self._setting.only and call.operation != "barrier":
                raise EmuError(f"the communicator is for AIV only, but {choice}", HcclCode.NOT_SUPPORT)
            return None, texts.note(aiv=f"not used: {choice}")
        assert self.buffers
        launch = self.buffers.task(
            KERNELS[call.operation], f"{call.operation} {choice.variant}", choice.blocks,
            OpArgs(send, recv, call.count_, op or "sum", call.root, call.operation),
            AlgArgs(is_small_count=choice.variant.endswith("small")), ExtraArgs(*call.vectors or ()), is_built_in=True,
        )  # fmt: skip
        launch.nbytes, launch.note = nbytes, texts.note(blocks=choice.blocks, tag=launch.resource.aiv_tag)
        return Guarded(self._group, launch, 0), texts.note(aiv=choice.variant)
