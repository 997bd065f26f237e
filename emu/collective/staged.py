"""Running the hardware's schedules: each instruction becomes a task on the communicator's links."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from emu.collective import lowering, schedules
from emu.collective.calls import Call
from emu.collective.lowering import RECV, SEND, SPARE, Copy, Instruction, Signal
from emu.collective.rules import NO_OP, UFUNCS
from emu.comm.state import Group
from emu.comm.transport import Link, Links
from emu.errors import EmuError
from emu.evidence.roster import BROKEN_BY
from emu.evidence.sync_trace import Journal
from emu.evidence.wait_table import Limit
from emu.job.task_types import TaskType
from emu.memory.buffer import Buffer
from emu.notify.notify import NotifyRecord, NotifyWait
from emu.stream import tasks
from emu.stream.executor import Engine


def _family(operation: str) -> str:
    return operation.removesuffix("_vc").removesuffix("_v")


def _raise(error: EmuError) -> None:
    raise error


class Staged:
    """One member's part in the schedules that the configuration asks for."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._requested = {}
        for operation in ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "scatter", "all_to_all"):
            levels = group.config.algorithms.get(operation.replace("_", ""))
            reduces = "reduce" in operation
            if (
                levels
                and ("pairwise" in levels) == (operation == "all_to_all")
                and not (reduces and group.config.strict)
            ):
                self._requested[operation] = levels
        self._links: Links | None = None

    def takes(self, operation: str) -> bool:
        return bool(self._requested) and self._group.size > 1 and _family(operation) in self._requested

    def _schedule(self, operation: str, root: int) -> schedules.Schedule:
        group = self._group
        levels = schedules.levels_of(group.topology, self._requested[operation])
        return schedules.schedule_for(operation, levels, group.soc, group.size, root)

    def build_links(self) -> None:
        """Make what the peers will need. It takes the topology, but no peer has to be there."""
        group, me = self._group, self._group.index
        if not self._requested or group.size == 1:
            return
        peers = {(peer, 0) for peer in range(group.size) if peer != me and "all_to_all" in self._requested}
        for operation in self._requested.keys() - {"all_to_all"}:
            for step in self._schedule(operation, -1):
                peers |= {
                    (each.source + each.target - me, each.lane) for each in step if me in (each.source, each.target)
                }
        links: list[Link] = [(kind, peer, lane) for peer, lane in sorted(peers) for kind in ("ready", "done")]
        self._links = Links(group, links, 1 + max(lane for _, lane in peers))
        group.announce_links()

    def prepare(
        self, call: Call, dtype: np.dtype[Any], send: Buffer | None, recv: Buffer | None, engine: Engine
    ) -> list[tuple[Engine, tasks.Task]]:
        """The call's tasks, each with its stream. Whatever can fail does so here, before any is enqueued."""
        group, links = self._group, self._links
        assert links
        group.await_links()
        servers = [seat.server for seat in group.topology.seats]
        capacity, operation = group.config.buffer_bytes // dtype.itemsize, _family(call.operation)
        if operation == "all_to_all":
            instructions = list(lowering.pairwise(call, group.index, servers, capacity))
        else:
            instructions = list(
                lowering.lower(call, group.index, servers, self._schedule(operation, call.root), capacity)
            )
        for half, place in enumerate((group.index, SPARE)):
            ends = [
                each.target_at + each.count_ for each in instructions if isinstance(each, Copy) and each.target == place
            ]
            links.back(half, max(ends, default=0) * dtype.itemsize)

        @functools.cache
        def memory(place: int) -> Buffer:
            own = {SEND: send, RECV: recv}.get(place)
            return (
                own
                if own is not None
                else links.buffer(group.index if place == SPARE else place, dtype, half=place == SPARE)
            )

        engines = [engine, *(stream._engine for stream, _, _ in links.aux)]

        def task_for(each: Instruction) -> tasks.Task:
            if isinstance(each, Signal):
                return self._signal(each, engines[each.lane], call.site)
            target, source = (memory(place)[at : at + each.count_] for place, at in (each[:2], each[2:4]))
            if each.reduce:
                assert call.op != NO_OP
                return Guarded(
                    group, tasks.Reduce(target, source, lambda dst, src: UFUNCS[call.op](dst, src, out=dst)), each.lane
                )
            copy = tasks.Copy(target, source)
            copy.type = TaskType.RDMA_SEND if each.rdma else TaskType.MEMCPY
            return Guarded(group, copy, each.lane)

        try:
            return [(engines[each.lane], task_for(each)) for each in instructions]
        except EmuError as error:
            if not group.has_lost_a_member():
                raise
            # That member's links went with it. The call will hang at its gate, where the diagnosis names the member.
            return [(engine, Guarded(group, tasks.Callback(functools.partial(_raise, error)), 0))]

    def _signal(self, signal: Signal, engine: Engine, site: int) -> tasks.Task:
        group, links = self._group, self._links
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
            timeout = float("inf") if is_local else group.timeout
            task = tasks.Blocking(TaskType.NOTIFY_WAIT, NotifyWait(notify, site, timeout, Limit.EXEC))
        else:
            record = NotifyRecord(notify, site, group.timeout, Limit.EXEC, engine.recorder)
            task = tasks.Blocking(TaskType.NOTIFY_RECORD, record)
        return _Inner(task) if is_local else Guarded(group, task, signal.lane)

    def destroy(self) -> None:
        if self._links:
            self._links.destroy()


class _Inner(tasks.Wrapper):
    """A task of a schedule. It is checked apart from the program, to which it promises no order."""

    def run(self, engine: Engine) -> int | None:
        return self.task.run(engine)

    def before(self, journal: Journal) -> None:
        with journal.inner():
            self.task.before(journal)

    def after(self, journal: Journal) -> None:
        with journal.inner():
            self.task.after(journal)


class Guarded(_Inner):
    """Its failure breaks the communicator, and once that is broken it moves nothing."""

    def __init__(self, group: Group, task: tasks.Task, lane: int) -> None:
        super().__init__(task)
        self._group, self._is_main = group, lane == 0

    def run(self, engine: Engine) -> int | None:
        if self._group.header[BROKEN_BY]:
            if engine.error or not self._is_main:  # it takes one error, on the user's stream, to say so
                return None
            raise self._group.broken()
        try:
            return self.task.run(engine)
        except EmuError as error:
            self._group.break_down(error)
            raise

    def discard(self) -> None:
        if self.type != TaskType.NOTIFY_RECORD:  # a record that a fault drops is lost unnoticed, as on hardware
            self._group.abandon()
