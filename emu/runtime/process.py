"""A process's life as a rank: its devices, and how it leaves the job."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any, TypeVar

from emu.core.device_context import Place
from emu.core.exchange import Exchange
from emu.core.rank_context import Member
from emu.errors import Code, EmuError
from emu.evidence.job_events import add_note
from emu.hang.agent import Monitor
from emu.hang.conclusion import lost_signals
from emu.hang.handler import RankJudge, note_failure
from emu.hang.watchdog import Watcher
from emu.ipc.namespace import Namespace
from emu.job.faults import Fault
from emu.job.job import Job
from emu.report.findings import Finding
from emu.runtime.device import Device
from emu.sanitizer.threads import watch_threads
from emu.schedule.seeded import Mischief
from emu.stream.executor import Engine
from emu.stream.stream import drain_all, raise_first

T = TypeVar("T")
MIN_VISIBLE_DEVICES = 8


class Rank:
    def __init__(self, job: Job, rank: int, bystanders: Collection[int] = ()) -> None:
        self.member = Member(job, rank)
        self.exchange = Exchange(self.member)
        self.device_count = max(MIN_VISIBLE_DEVICES, job.topology.devices_per_server)
        self._held: list[Namespace] = []
        self._devices: dict[int, Device] = {}
        self._parts: dict[object, Any] = {}
        self._lock = threading.Lock()
        for spec in job.settings.faults:
            self.member.faults.arm(Fault(spec))
        if self.member.faults.waiting or job.settings.seed is not None or self.member.journal:
            self.member.interpose = Mischief(self.member)
        if self.member.journal:
            watch_threads(self.member.journal)
        self.member.judge = RankJudge(self.member)
        self._monitor = Monitor(self.member, bystanders)

    def device(self, index: int | None = None) -> Device:
        """Select this thread's device."""
        member = self.member
        member.check()
        if index is None:
            index = member.thread.device
        if index is None:
            index = member.job.topology.seats[member.rank].device
        if not (isinstance(index, Integral) and 0 <= index < self.device_count):
            raise EmuError(
                f"there is no device {index!r:.60}: this job has devices 0 to {self.device_count - 1}",
                Code.INVALID_DEVICEID,
            )
        index = int(index)
        with self._lock:
            if index not in self._devices:
                self._devices[index] = Device(Place(member, index))
        member.thread.device = index
        return self._devices[index]

    def part(self, kind: Callable[[], T]) -> T:
        """What a higher layer keeps for this rank: one ``kind()``, made at first use."""
        part: T = self._parts[kind] if kind in self._parts else self._parts.setdefault(kind, kind())
        return part

    def inject(self, fault: Fault) -> None:
        member = self.member
        member.check()
        fault._check_rank(member.job.size)
        member.faults.arm(fault)
        if fault in member.faults.waiting:
            add_note(member.job, "fault-armed", spec=fault._spec, rank=member.rank)
            member.interpose = member.interpose or Mischief(member)

    def hold(self, job: int) -> Namespace | None:
        """Keep another job's names alive, until the result is left or this rank leaves."""
        if job == self.member.job.id:
            return None
        self._held = [*(space for space in self._held if space.close.alive), Namespace.enter(job, None)]
        return self._held[-1]

    def warnings(self) -> list[Finding]:
        """Those about this rank's own doings, for when there is no launcher to report them."""
        watcher, rank = Watcher(self.member.job, time.sleep), self.member.rank
        own = [each for each in watcher.collisions() if each.records[-1].rank == rank]
        return lost_signals(own) + watcher.unfired_faults(rank)

    def _engines(self) -> list[Engine]:
        return [engine for device in list(self._devices.values()) for engine in device._engines()]

    def unfinished(self) -> list[str]:
        """A line for each stream that has tasks left."""
        return [text for engine in self._engines() if (text := engine.describe_unfinished())]

    def end_streams(self) -> None:
        """Drop their tasks and end their threads, for a process that outlives its rank."""
        for engine in self._engines():
            with contextlib.suppress(EmuError):  # stuck in a kernel; it ends when that returns
                engine.close()

    def drain(self) -> None:
        """Finish every stream's work, and raise the earliest error that the program has not seen."""
        while True:  # callbacks can enqueue more
            engines = self._engines()
            drain_all(engines, 0, float("inf"))
            raise_first([engine for engine in engines if not engine.error_was_raised])
            if all(engine.is_drained for engine in engines):
                return

    def leave(self, failure: BaseException | None = None) -> None:
        if not self.member.refusal:
            if failure is not None:
                note_failure(self.member, failure)
            self._monitor.end()
            self.member.leave(failed=failure is not None)
            for space in self._held:
                space.leave()
