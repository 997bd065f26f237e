"""A process's life as a rank: its devices, and how it leaves the job."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any, TypeVar

from emu.core.device_context import DeviceContext
from emu.core.exchange import Exchange
from emu.core.rank_context import RankContext
from emu.errors import AclCode, EmuError
from emu.evidence.job_events import add_job_event
from emu.hang.agent import RankAgent
from emu.hang.conclusion import lost_signals
from emu.hang.handler import HangHandler, record_failure
from emu.hang.watchdog import Watchdog
from emu.ipc.namespace import Namespace
from emu.job.faults import Fault
from emu.job.job import Job
from emu.report.findings import Finding
from emu.runtime.device import Device
from emu.sanitizer.threads import watch_threads
from emu.schedule.seeded import Mischief
from emu.stream.executor import StreamExecutor
from emu.stream.stream import drain_all, raise_first

T = TypeVar("T")
MIN_VISIBLE_DEVICES = 8


class RankProcess:
    def __init__(self, job: Job, rank: int, bystanders: Collection[int] = ()) -> None:
        self.rank_context = RankContext(job, rank)
        self.exchange = Exchange(self.rank_context)
        self.device_count = max(MIN_VISIBLE_DEVICES, job.topology.devices_per_server)
        self._held: list[Namespace] = []
        self._devices: dict[int, Device] = {}
        self._parts: dict[object, Any] = {}
        self._lock = threading.Lock()
        for spec in job.settings.faults:
            self.rank_context.faults.arm(Fault(spec))
        if self.rank_context.faults.waiting or job.settings.seed is not None or self.rank_context.sync_trace:
            self.rank_context.interpose = Mischief(self.rank_context)
        if self.rank_context.sync_trace:
            watch_threads(self.rank_context.sync_trace)
        self.rank_context.hang_handler = HangHandler(self.rank_context)
        self._agent = RankAgent(self.rank_context, bystanders)

    def device(self, index: int | None = None) -> Device:
        """Select this thread's device."""
        rank_context = self.rank_context
        rank_context.check()
        if index is None:
            index = rank_context.thread.device
        if index is None:
            index = rank_context.job.topology.placements[rank_context.rank].device
        if not (isinstance(index, Integral) and 0 <= index < self.device_count):
            raise EmuError(
                f"there is no device {index!r:.60}: this job has devices 0 to {self.device_count - 1}",
                AclCode.INVALID_DEVICEID,
            )
        index = int(index)
        with self._lock:
            if index not in self._devices:
                self._devices[index] = Device(DeviceContext(rank_context, index))
        rank_context.thread.device = index
        return self._devices[index]

    def part(self, kind: Callable[[], T]) -> T:
        """What a higher layer keeps for this rank: one ``kind()``, made at first use."""
        part: T = self._parts[kind] if kind in self._parts else self._parts.setdefault(kind, kind())
        return part

    def inject(self, fault: Fault) -> None:
        rank_context = self.rank_context
        rank_context.check()
        fault.check_rank(rank_context.job.size)
        rank_context.faults.arm(fault)
        if fault in rank_context.faults.waiting:
            add_job_event(rank_context.job, "fault-armed", spec=fault.spec, rank=rank_context.rank)
            rank_context.interpose = rank_context.interpose or Mischief(rank_context)

    def hold(self, job: int) -> Namespace | None:
        """Keep another job's names alive, until the result is left or this rank leaves."""
        if job == self.rank_context.job.id:
            return None
        self._held = [*(space for space in self._held if space.close.alive), Namespace.enter(job, None)]
        return self._held[-1]

    def warnings(self) -> list[Finding]:
        """Those about this rank's own doings, for when there is no launcher to report them."""
        watchdog, rank = Watchdog(self.rank_context.job, time.sleep), self.rank_context.rank
        own = [each for each in watchdog.collisions() if each.records[-1].rank == rank]
        return lost_signals(own) + watchdog.unfired_faults(rank)

    def executors(self) -> list[StreamExecutor]:
        return [executor for device in list(self._devices.values()) for executor in device.executors()]

    def unfinished(self) -> list[str]:
        """A line for each stream that has tasks left."""
        return [text for executor in self.executors() if (text := executor.describe_unfinished())]

    def end_streams(self) -> None:
        """Drop their tasks and end their threads, for a process that outlives its rank."""
        for executor in self.executors():
            with contextlib.suppress(EmuError):  # stuck in a kernel; it ends when that returns
                executor.close()

    def drain(self) -> None:
        """Finish every stream's work, and raise the earliest error that the program has not seen."""
        while True:  # callbacks can enqueue more
            executors = self.executors()
            drain_all(executors, 0, float("inf"))
            raise_first([executor for executor in executors if not executor.error_was_raised])
            if all(executor.is_drained for executor in executors):
                return

    def leave(self, failure: BaseException | None = None) -> None:
        if not self.rank_context.refusal:
            if failure is not None:
                record_failure(self.rank_context, failure)
            self._agent.end()
            self.rank_context.leave(failed=failure is not None)
            for space in self._held:
                space.leave()
