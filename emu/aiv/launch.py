"""The task that runs a kernel. Each block is a helper of the stream, so it is traced and diagnosed as streams are."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from emu.aiv.arguments import AlgArgs, ExtraArgs, OpArgs, ResourceArgs, TopoArgs
from emu.aiv.core import Core, Hardware
from emu.errors import AclCode, EmuError
from emu.evidence.wait_table import ENQUEUED, WaitKind
from emu.job.task_types import TaskType
from emu.stream.executor import StreamExecutor
from emu.stream.progress import StreamWait
from emu.stream.tasks import Task, call_user_code

Kernel = Callable[[Core], object]


@dataclass(eq=False)
class Launch(Task):
    """``before_all`` is run by block 0, before any other starts. ``connect`` fills in the peers' buffers."""

    type = TaskType.AIV_KERNEL
    moves_data = True
    deadline = math.inf

    kernel: Kernel
    before_all: Kernel | None
    connect: Callable[[], Sequence[int | None]]
    op: OpArgs
    topo: TopoArgs
    resource: ResourceArgs
    alg: AlgArgs
    extra: ExtraArgs
    timeout: float
    is_built_in: bool

    def run(self, executor: StreamExecutor) -> None:
        self.job_ranks = self.connect()
        self.deadline = time.monotonic() + self.timeout
        blocks = executor.blocks(self.resource.num_blocks)
        if self.before_all:
            self._on(blocks[:1], self.before_all, executor)
        self._on(blocks, self.kernel, executor)
        if time.monotonic() > self.deadline:
            raise EmuError(f"it ran past the launch's timeout of {self.timeout:g} s", AclCode.VECTOR_CORE_TIMEOUT)

    def _on(self, blocks: Sequence[StreamExecutor], kernel: Kernel, executor: StreamExecutor) -> None:
        errors: list[EmuError] = []

        def stop_all(error: EmuError) -> None:
            errors.append(error)
            for block in blocks if len(errors) == 1 else ():
                block.drop_tasks(EmuError("another block has failed", AclCode.STREAM_ABORT))

        try:
            for block in blocks:
                block.push(_Block(self, kernel, errors, stop_all), self.site)
            for block in blocks:
                executor.rank_context.block(
                    StreamWait(block, WaitKind.BLOCK, block.counts[ENQUEUED], self.site, math.inf)
                )
                block.note_done()
        except EmuError as error:  # the stream was aborted or destroyed
            stop_all(error)
        if errors:
            raise errors[0]


class _Block(Task):
    type = TaskType.AIV_BLOCK

    def __init__(
        self, launch: Launch, kernel: Kernel, errors: list[EmuError], fail: Callable[[EmuError], None]
    ) -> None:
        self._launch, self._kernel, self._errors, self._fail, self.name = launch, kernel, errors, fail, launch.name

    def run(self, executor: StreamExecutor) -> None:
        if not isinstance(executor.hardware, Hardware):
            executor.hardware = Hardware(executor)
        core = Core(self._launch, executor, executor.hardware)
        try:
            if not self._errors:
                call_user_code(self._kernel, [core], AclCode.VECTOR_CORE_EXCEPTION)
        except EmuError as cause:
            error = EmuError(f"block {executor.block}: {cause}")
            vars(error).update(vars(cause))
            error.__cause__ = cause.__cause__ or cause
            self._fail(error)
        finally:
            if core.pipes:
                core.pipes.drain()
