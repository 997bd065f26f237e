"""Running the hardware's schedules: each instruction becomes a task on the communicator's links."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from emu.collective import lowering, schedules
from emu.collective.calls import CollectiveCall
from emu.collective.lowering import RECV, SEND, SPARE, CopyStep, Instruction, SignalStep
from emu.collective.rules import NO_OP, UFUNCS
from emu.comm.state import CommState
from emu.comm.transport import Link, Transport
from emu.errors import EmuError
from emu.evidence.roster import BROKEN_BY
from emu.evidence.sync_trace import SyncTrace
from emu.evidence.wait_table import TimeoutSource
from emu.job.task_types import TaskType
from emu.memory.buffer import Buffer
from emu.notify.notify import NotifyRecord, NotifyWait
from emu.stream import tasks
from emu.stream.executor import StreamExecutor


def _family(operation: str) -> str:
    return operation.removesuffix("_vc").removesuffix("_v")


def _raise(error: EmuError) -> None:
    raise error


class StagedAlgorithm:
    """One member's part in the schedules that the configuration asks for."""

    def __init__(self, comm_state: CommState) -> None:
        self.comm_state = comm_state
        self._requested = {}
        for operation in ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "scatter", "all_to_all"):
            levels = comm_state.config.algorithms.get(operation.replace("_", ""))
            reduces = "reduce" in operation
            if (
                levels
                and ("pairwise" in levels) == (operation == "all_to_all")
                and not (reduces and comm_state.config.strict)
            ):
                self._requested[operation] = levels
        self._transport: Transport | None = None

    def takes(self, operation: str) -> bool:
        return bool(self._requested) and self.comm_state.size > 1 and _family(operation) in self._requested

    def _schedule(self, operation: str, root: int) -> schedules.Schedule:
        comm_state = self.comm_state
        levels = schedules.levels_of(comm_state.topology, self._requested[operation])
        return schedules.schedule_for(operation, levels, comm_state.soc, comm_state.size, root)

    def build_links(self) -> None:
        """Make what the peers will need. It takes the topology, but no peer has to be there."""
        comm_state, me = self.comm_state, self.comm_state.index
        if not self._requested or comm_state.size == 1:
            return
        peers = {(peer, 0) for peer in range(comm_state.size) if peer != me and "all_to_all" in self._requested}
        for operation in self._requested.keys() - {"all_to_all"}:
            for step in self._schedule(operation, -1):
                peers |= {
                    (each.source + each.target - me, each.lane) for each in step if me in (each.source, each.target)
                }
        links: list[Link] = [(kind, peer, lane) for peer, lane in sorted(peers) for kind in ("ready", "done")]
        self._transport = Transport(comm_state, links, 1 + max(lane for _, lane in peers))
        comm_state.announce_links()

    def prepare(
        self,
        call: CollectiveCall,
        dtype: np.dtype[Any],
        send: Buffer | None,
        recv: Buffer | None,
        executor: StreamExecutor,
    ) -> list[tuple[StreamExecutor, tasks.Task]]:
        """The call's tasks, each with its stream. Whatever can fail does so here, before any is enqueued."""
        comm_state, links = self.comm_state, self._transport
        assert links
        comm_state.await_links()
        servers = [placement.server for placement in comm_state.topology.placements]
        capacity, operation = comm_state.config.buffer_bytes // dtype.itemsize, _family(call.operation)
        if operation == "all_to_all":
            instructions = list(lowering.pairwise(call, comm_state.index, servers, capacity))
        else:
            instructions = list(
                lowering.lower(call, comm_state.index, servers, self._schedule(operation, call.root), capacity)
            )
        for half, place in enumerate((comm_state.index, SPARE)):
            ends = [
                each.target_at + each.count_
                for each in instructions
                if isinstance(each, CopyStep) and each.target == place
            ]
            links.back(half, max(ends, default=0) * dtype.itemsize)

        @functools.cache
        def memory(place: int) -> Buffer:
            own = {SEND: send, RECV: recv}.get(place)
            return (
                own
                if own is not None
                else links.buffer(comm_state.index if place == SPARE else place, dtype, half=place == SPARE)
            )

        executors = [executor, *(stream.executor for stream, _, _ in links.aux)]

        def task_for(each: Instruction) -> tasks.Task:
            if isinstance(each, SignalStep):
                return self._signal(each, executors[each.lane], call.site)
            target, source = (memory(place)[at : at + each.count_] for place, at in (each[:2], each[2:4]))
            if each.reduce:
                assert call.op != NO_OP
                return Guarded(
                    comm_state,
                    tasks.Reduce(target, source, lambda dst, src: UFUNCS[call.op](dst, src, out=dst)),
                    each.lane,
                )
            copy = tasks.Copy(target, source)
            copy.type = TaskType.RDMA_SEND if each.rdma else TaskType.MEMCPY
            return Guarded(comm_state, copy, each.lane)

        try:
            return [(executors[each.lane], task_for(each)) for each in instructions]
        except EmuError as error:
            if not comm_state.has_lost_a_member():
                raise
            # That member's links went with it. The call will hang at its gate, where the diagnosis names the member.
            return [(executor, Guarded(comm_state, tasks.Callback(functools.partial(_raise, error)), 0))]

    def _signal(self, signal: SignalStep, executor: StreamExecutor, site: int) -> tasks.Task:
        comm_state, links = self.comm_state, self._transport
        assert links
        is_local = signal.kind in ("fork", "join")
        link = (signal.kind, signal.peer, signal.lane)
        if is_local:
            _, fork, join = links.aux[signal.peer - 1]
            notify = fork if signal.kind == "fork" else join
        else:
            notify = links.incoming[link] if signal.waits else links.outgoing(link)
        if signal.waits:
            # An aux stream waits for the fork for as long as the user's stream takes to get there.
            timeout = float("inf") if is_local else comm_state.timeout
            task = tasks.Blocking(TaskType.NOTIFY_WAIT, NotifyWait(notify, site, timeout, TimeoutSource.EXEC))
        else:
            record = NotifyRecord(notify, site, comm_state.timeout, TimeoutSource.EXEC, executor.recorder)
            task = tasks.Blocking(TaskType.NOTIFY_RECORD, record)
        return _Inner(task) if is_local else Guarded(comm_state, task, signal.lane)

    def destroy(self) -> None:
        if self._transport:
            self._transport.destroy()


class _Inner(tasks.Wrapper):
    """A task of a schedule. It is checked apart from the program, to which it promises no order."""

    def run(self, executor: StreamExecutor) -> int | None:
        return self.task.run(executor)

    def before(self, sync_trace: SyncTrace) -> None:
        with sync_trace.inner():
            self.task.before(sync_trace)

    def after(self, sync_trace: SyncTrace) -> None:
        with sync_trace.inner():
            self.task.after(sync_trace)


class Guarded(_Inner):
    """Its failure breaks the communicator, and once that is broken it moves nothing."""

    def __init__(self, comm_state: CommState, task: tasks.Task, lane: int) -> None:
        super().__init__(task)
        self.comm_state, self._is_main = comm_state, lane == 0

    def run(self, executor: StreamExecutor) -> int | None:
        if self.comm_state.header[BROKEN_BY]:
            if executor.error or not self._is_main:  # it takes one error, on the user's stream, to say so
                return None
            raise self.comm_state.broken()
        try:
            return self.task.run(executor)
        except EmuError as error:
            self.comm_state.break_down(error)
            raise

    def discard(self) -> None:
        if self.type != TaskType.NOTIFY_RECORD:  # a record that a fault drops is lost unnoticed, as on hardware
            self.comm_state.abandon()
