"""One member's place in a communicator: joining it, meeting the others, and failing together."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from emu.comm.config import FINGERPRINTED, Config
from emu.comm.waits import CONNECT_TAG, ConnectWait
from emu.errors import AclCode, EmuError, HcclCode
from emu.evidence import roster
from emu.evidence.roster import BROKEN_BY, Roster
from emu.evidence.strings import StringTableReader
from emu.hang.handler import publish_finding
from emu.ipc import namespace
from emu.ipc.names import DEVICE_MEMORY, MissingName, Uid
from emu.ipc.parking import ParkingLot, Sleeper, wake
from emu.job.job import lease_of
from emu.memory.arena import Arena
from emu.memory.buffer import Buffer, allocate, open_memory
from emu.memory.region import Owner
from emu.report.findings import Finding, Site
from emu.report.text import render
from emu.runtime.device import Device
from emu.stream.stream import Stream
from emu.topology.model import Placement, Topology

T = TypeVar("T")


class CommState:
    def __init__(self, device: Device, lot: ParkingLot, size: int, index: int, name: str, config: Config) -> None:
        self.device = device
        self.device_context = device.device_context
        self.rank_context = rank_context = device.device_context.rank_context
        self.size, self.index, self.name, self.config = size, index, name, config
        self.roster = Roster(lot, size)
        self.lot, self.header, self.row = lot, self.roster.header, self.roster.row(index)
        self.timeout = math.inf if rank_context.job.settings.timeouts_suspended else config.exec_timeout
        self.connect_timeout = math.inf if rank_context.job.settings.timeouts_suspended else config.connect_timeout
        self.owner = Owner.of(device.device_context)
        self._parts: dict[object, Any] = {}
        self._finishers: list[Callable[[], object]] = []
        self._releasers: list[Callable[[], object]] = []
        self._making = threading.RLock()
        self._is_destroyed = False
        self.soc, self.has_pods = rank_context.job.topology.soc, rank_context.job.topology.has_pods
        self.explain_mismatch: Callable[[], Finding | None] = lambda: None
        self.arena = functools.lru_cache(maxsize=4096)(_open_arena)
        self._connected = self._withdrawn = False
        self.ident = roster.ident_of(self.roster.uid, index)
        if (
            rank_context.sync_trace
        ):  # to the checker it is memory: a byte for collectives, and one for each peer and direction
            rank_context.sync_trace.created(0, "communicator", self.ident, name, device.physical_id, 0, 1 + 2 * size)

    def introduce(self, members: Sequence[tuple[int, Placement]] | None) -> None:
        """Say how large the communicator is and, if known, the process and seat of each member."""
        with self.rank_context.holding(self.lot):
            if not self.header[roster.SIZE]:
                self.roster.name[:] = self.name.encode()[: len(self.roster.name)].ljust(len(self.roster.name), b"\0")
                for index, (who, placement) in enumerate(members or ()):
                    self._fill(self.roster.row(index), who, placement)
                self.header[roster.SIZE] = self.size
            elif self.header[roster.SIZE] != self.size:
                message = (
                    f"members disagree on the communicator's size: {self.header[roster.SIZE]}, but {self.size} here"
                )
                raise EmuError(message, HcclCode.PARA)
            if self.row[roster.STATE] != roster.ABSENT:
                message = (
                    f"rank {self.index} of communicator {self.name!r} was already taken by pid {self.row[roster.PID]}"
                )
                raise EmuError(message, HcclCode.PARA)

    def join(self, placement: Placement) -> None:
        rank_context = self.rank_context
        with rank_context.holding(self.lot):
            self.introduce(None)
            self._fill(self.row, roster.pack_who(rank_context.job.id, rank_context.rank), placement)
            self.row[roster.PID], self.row[roster.CONFIG] = rank_context.pid, self.config.fingerprint
            self.row[roster.STATE] = roster.PRESENT
            sleepers = self._count_in(roster.JOINED)
        wake(sleepers)

    @staticmethod
    def _fill(row: memoryview, who: int, placement: Placement) -> None:
        row[roster.WHO], row[roster.SERVER], row[roster.DEVICE], row[roster.POD] = who, *placement

    def members(self) -> list[tuple[int, Placement]]:
        columns = (self.roster.column(field) for field in (roster.WHO, roster.SERVER, roster.DEVICE, roster.POD))
        return [(who, Placement(*placement)) for who, *placement in zip(*columns, strict=True)]

    @functools.cached_property
    def topology(self) -> Topology:
        return Topology(self.soc, [placement for _, placement in self.members()], self.has_pods)

    def connect(self, code: str) -> None:
        """Block until all have joined, and check that they fit together. ``code`` is the vendor's for the timeout."""
        if self._connected:
            return
        self.rank_context.block(ConnectWait(self, code, roster.JOINED))
        devices = list(zip(self.roster.column(roster.SERVER), self.roster.column(roster.DEVICE), strict=True))
        if len(set(devices)) < self.size:
            raise EmuError(self._clash(devices), HcclCode.PARA)
        configs = self.roster.column(roster.CONFIG)
        if len(set(configs)) > 1:
            other = next(index for index, config in enumerate(configs) if config != configs[self.index])
            raise EmuError(
                f"ranks {self.job_rank(self.index)} and {self.job_rank(other)} configure communicator {self.name!r} "
                f"differently (EI0005): {FINGERPRINTED} must be the same for all",
                HcclCode.PARA,
            )
        self._connected = True

    def withdraw(self) -> None:
        """Give up connecting, so that a late member does not find us there, and we can try again."""
        with self.rank_context.holding(self.lot):
            if self.header[roster.JOINED] < self.size and not (self.header[roster.LINKED] or self._withdrawn):
                self.header[roster.JOINED] -= 1
                self.row[roster.STATE], self._withdrawn = roster.ABSENT, True

    def has_lost_a_member(self) -> bool:
        for who, state in zip(self.roster.column(roster.WHO), self.roster.column(roster.STATE), strict=True):
            job, rank = roster.unpack_who(who)
            if state == roster.DESTROYED or not namespace.is_leased(job, lease_of(rank)):
                return True
        return False

    def announce_transport(self) -> None:
        with self.rank_context.holding(self.lot):
            sleepers = self._count_in(roster.LINKED)
        wake(sleepers)

    def await_transports(self) -> None:
        self.connect("EI0006")
        self.rank_context.block(ConnectWait(self, "EI0006", roster.LINKED))

    def _count_in(self, counter: int) -> list[Sleeper]:
        self.header[counter] += 1
        return self.lot.unpark(CONNECT_TAG) if self.header[counter] == self.size else []

    def _clash(self, devices: list[tuple[int, int]]) -> str:
        lines = [f"members of communicator {self.name!r} have selected the same device:"]
        for index, (pid, device) in enumerate(zip(self.roster.column(roster.PID), devices, strict=True)):
            clashes = devices.count(device) > 1
            if (clashes or self.size <= 16) and len(lines) <= 32:
                lines.append(
                    f"  rank {self.job_rank(index)}  pid {pid}  server {device[0]}  device {device[1]}"
                    + "  <- clash" * clashes
                )
        return "\n".join([*lines, "Call emu.device(...) with a different device on each rank before making it."])

    def job_rank(self, index: int) -> int:
        """A member's rank in the job; for one of another job, its rank in the communicator."""
        job, rank = roster.unpack_who(self.roster.row(index)[roster.WHO])
        return rank if job == self.rank_context.job.id else index

    def site_of(self, index: int, site: int, stream: int, what: str) -> Site:
        row = self.roster.row(index)
        job, rank = roster.unpack_who(row[roster.WHO])
        file, line = StringTableReader(self.rank_context.job.file(f"strings-{rank}", job)).line(site) or (None, None)
        if self.roster.column(roster.WHO).count(row[roster.WHO]) > 1:
            what += f" on device {row[roster.DEVICE]}"
        return Site(self.job_rank(index), row[roster.PID], row[roster.DEVICE], stream, self.name, file, line, what)

    # Once a call has failed on one member, the members are out of step for good. All later calls then fail at once.

    def break_down(self, cause: EmuError, *, is_mismatch: bool = False) -> None:
        header = self.header
        if not self.lot.take(1):  # a stopped member may hold it; the others then time out
            return
        try:
            if header[BROKEN_BY]:
                return
            header[roster.BROKEN_CODE] = cause.code
            header[roster.VERDICT] = int(cause.verdict or 0)
            header[roster.IS_MISMATCH] = is_mismatch
            header[BROKEN_BY] = 1 + self.index
            sleepers = self.lot.unpark_range(0, CONNECT_TAG)
        finally:
            self.lot.give()
        wake(sleepers)

    def abandon(self) -> None:
        self.break_down(EmuError("a stream dropped the call", AclCode.STREAM_ABORT))

    def refuse(self, finding: Finding, *, is_collective: bool) -> EmuError:
        """Report a mismatch that this member has found, and return the error to fail with."""
        error = _error_of(finding)
        error.verdict = publish_finding(self.rank_context.job, finding)
        self.break_down(error, is_mismatch=is_collective)
        return error

    def broken(self) -> EmuError:
        header = self.header
        index = header[BROKEN_BY] - 1
        job, rank = roster.unpack_who(self.roster.row(index)[roster.WHO])
        finding = self.explain_mismatch() if header[roster.IS_MISMATCH] else None
        message = f"communicator {self.name!r} is unusable, because a call on it failed on rank {self.job_rank(index)}"
        message += ", or was dropped there" * (header[roster.BROKEN_CODE] == AclCode.STREAM_ABORT)
        error = _error_of(finding) if finding else EmuError(message, header[roster.BROKEN_CODE])
        if job == self.rank_context.job.id:
            error.verdict, error.follows_rank = (
                str(header[roster.VERDICT] or ""),
                rank if rank != self.rank_context.rank else None,
            )
            if error.verdict and not finding:
                error = self.rank_context.hang_handler.recall(error)
        return error

    def check_heartbeats(self, indexes: Iterable[int]) -> None:
        """The job's watcher sees to its own ranks, but nobody else would notice that another job's has gone."""
        whos = self.roster.column(roster.WHO)
        if min(filter(None, whos)) >> 32 == max(whos) >> 32:
            return
        for index in indexes:
            row = self.roster.row(index)
            job, rank = roster.unpack_who(row[roster.WHO])
            if row[roster.WHO] and job != self.rank_context.job.id and not namespace.is_leased(job, lease_of(rank)):
                message = f"rank {index} of communicator {self.name!r}, pid {row[roster.PID]}, has exited or died"
                raise EmuError(message, HcclCode.REMOTE)

    # What the layers above build on it.

    def check(self) -> None:
        self.rank_context.check()
        if self._is_destroyed:
            raise EmuError(f"communicator {self.name!r} was destroyed", AclCode.INVALID_HANDLE)

    def part(self, make: Callable[[CommState], T]) -> T:
        """One ``make(self)``, made at first use."""
        with self._making:
            if make not in self._parts:
                self._parts[make] = make(self)
            part: T = self._parts[make]
        return part

    def at_end(self, release: Callable[[], object] | None = None, *, first: Callable[[], object] | None = None) -> None:
        """When the communicator is destroyed, every ``first`` is called before any ``release``."""
        if first:
            self._finishers.append(first)
        if release:
            self._releasers.append(release)

    def stream(self, stream: Stream | None) -> Stream:
        if stream is None:
            return self.device.default_stream
        if not isinstance(stream, Stream):
            raise EmuError(f"stream= takes a Stream, not {type(stream).__name__} (EI0003)", HcclCode.PARA)
        if stream.device_context is not self.device_context:
            devices = (
                f"the communicator is on device {self.device.physical_id}, "
                f"but the stream is on device {stream.device_context.device}"
            )
            raise EmuError(f"{devices} (EI0003)", HcclCode.PARA)
        return stream

    def shared_buffer(self, name: str, nbytes: int) -> Buffer:
        """Zeroed bytes that take memory only where they are used, and are freed with the communicator."""
        buffer = allocate(self.device.sparse_heap, nbytes, "u1", name)
        self.at_end(lambda: buffer.free() if buffer.region.is_valid else None)
        return buffer

    def open(self, key: str) -> Buffer:
        return open_memory(self.device_context, key)

    def finish_work(self) -> None:
        """Wait for the work of what was built on the communicator."""
        for finish in list(self._finishers):
            finish()

    def mark_destroyed(self) -> bool:
        """False if it already was. From now on, no call can be submitted."""
        with self.rank_context.submit_lock:
            was_destroyed = self._is_destroyed
            self._is_destroyed = True
        return not was_destroyed

    def release(self) -> None:
        """Give back what was built on the communicator. All is released even if some step fails."""
        with contextlib.ExitStack() as stack, self._making:
            for release in self._releasers:
                stack.callback(release)
            self._finishers = []
            self._releasers = []
            self._parts.clear()

    def leave(self) -> None:
        if self.rank_context.sync_trace:
            self.rank_context.sync_trace.ended("communicator", self.ident)
        with contextlib.suppress(EmuError), self.rank_context.holding(self.lot):
            if not self._withdrawn:
                self.row[roster.STATE] = roster.DESTROYED


class HasCommState(Protocol):
    """A communicator, as the layers below that class know it."""

    def checked_state(self) -> CommState: ...


def state_of(comm: HasCommState) -> CommState:
    if not hasattr(comm, "all_reduce"):
        raise EmuError(f"expected a communicator, such as emu.world(), not {comm!r:.60}", HcclCode.PARA)
    return comm.checked_state()


def _open_arena(job: int, rank: int, serial: int) -> Arena:
    try:
        return Arena.open(f"{DEVICE_MEMORY}{Uid(job, rank, serial)}")
    except MissingName:
        raise EmuError(f"rank {rank} has freed a buffer that the call uses", AclCode.INVALID_HANDLE) from None


def _error_of(finding: Finding) -> EmuError:
    error = EmuError(render([finding]), HcclCode.INTERNAL)
    error.findings = [finding.to_json()]
    return error
