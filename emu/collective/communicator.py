"""The ways to make a communicator, and its end."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from emu.collective import arguments
from emu.collective.arguments import bad
from emu.collective.methods import CollectiveMethods
from emu.comm.config import Config
from emu.comm.state import CommState
from emu.core.device_context import checked_name
from emu.core.safepoints import api_call
from emu.errors import EmuError, HcclCode
from emu.evidence import roster
from emu.ipc.mutex import Mutex
from emu.ipc.names import MissingName, Uid
from emu.ipc.namespace import Namespace
from emu.ipc.parking import ParkingLot
from emu.job.identity import Identity, job_id
from emu.job.job import Job
from emu.runtime import api
from emu.runtime.device import Device
from emu.topology.model import MAX_RANKS, Placement, Topology
from emu.topology.ranktable import load_table

ROOT_INFO_BYTES = 4108
_ROOT_INFO = re.compile(rb"hccl-emu root info 1 ([0-9a-f-]{26})\0*")
_OPTIONS = ("name", "buffer_size", "deterministic", "algorithm", "exec_timeout", "expansion_mode")


@dataclass
class _Registry:
    """What one rank remembers. Members derive a communicator's id alike, from how many such they have made."""

    made: collections.Counter[object] = field(default_factory=collections.Counter)
    current: dict[object, Communicator] = field(default_factory=dict)
    roots: dict[Uid, ParkingLot] = field(default_factory=dict)  # made for root info, and not yet joined
    lock: threading.RLock = field(default_factory=threading.RLock)  # never held in a wait for other ranks


def _registry() -> _Registry:
    return api.current().rank_context.part(_Registry)


class Communicator(CollectiveMethods):
    """One rank's end of a group of devices. It belongs to the device that was current when it was made.

    Each constructor takes ``name``, ``buffer_size``, ``deterministic``, ``algorithm``, ``exec_timeout`` and
    ``expansion_mode``.
    """

    _options: dict[str, Any]
    _is_sub = False
    _foreign: Namespace | None = None  # the job that has the communicator's names, if not ours

    @property
    def topology(self) -> dict[str, Any]:
        """The fields of ``HcclTopoAttr``."""
        return self.checked_state().topology.attributes(self.rank)

    @staticmethod
    @api_call
    def root_info() -> bytes:
        """For one rank to make, and to give to all that are to call ``from_root_info``."""
        rank_context = api.current().rank_context
        rank_context.check()
        uid = rank_context.new_uid()
        _registry().roots[uid] = roster.create_segment(uid)
        return f"hccl-emu root info 1 {uid}".encode().ljust(ROOT_INFO_BYTES, b"\0")

    @classmethod
    @api_call
    def from_root_info(cls, info: bytes, rank: int, size: int, **options: Any) -> Communicator:
        """Blocks until all ``size`` ranks have called it. They need not be of one job."""
        match = _ROOT_INFO.fullmatch(bytes(info)) if isinstance(info, bytes | bytearray | memoryview) else None
        if match is None or len(match[0]) != ROOT_INFO_BYTES:
            raise bad(f"this is not the {ROOT_INFO_BYTES} bytes that Communicator.root_info() returned")
        if not (isinstance(size, int) and 1 <= size <= MAX_RANKS):
            raise bad(f"size must be from 1 to {MAX_RANKS}, not {size!r:.60}")
        rank, uid, process = (
            arguments.rank_of("from_root_info", "rank", rank, size),
            Uid.find(match[1].decode()),
            api.current(),
        )
        try:
            foreign = process.hold(uid.job)
            lot = roster.open_segment(uid)
        except MissingName:
            raise bad("this root info is stale: the process that made it, or its communicator, has ended") from None
        comm = cls._create(process.device(), lot, size, rank, f"comm-{uid.serial:x}", options, None)
        comm._foreign = foreign
        comm._connect("EI0015")
        _registry().roots.pop(uid, None)
        return comm

    @classmethod
    @api_call
    def from_rank_table(cls, path: str | os.PathLike[str], rank: int, **options: Any) -> Communicator:
        """Blocks until every rank of the table has called it. They must be of one job."""
        return cls.join_table(os.fspath(path), rank, options, by_hand=False)

    @classmethod
    def join_table(cls, path: str, rank: int, options: dict[str, Any], *, by_hand: bool) -> Communicator:
        """Programs that were started ``by_hand`` have a job each. They meet in one that the table's file names."""
        process = api.current()
        job, foreign = process.rank_context.job, None
        topology = load_table(path, job.settings.soc)
        rank = arguments.rank_of("from_rank_table", "rank", rank, len(topology.placements))
        key, known = ("table", topology.dumps(), topology.label), _registry().current
        if (key, rank) in known and known[key, rank].parts:
            raise EmuError(
                f"rank {rank} already has a communicator from this table; destroy it first", HcclCode.UNAVAIL
            )
        if by_hand:
            name = f"rank table {os.path.realpath(path)}"
            job = Job.join(Identity(job_id(name), name))
            foreign = process.hold(job.id)
            job.space.leave()
        members = [(0, placement) for placement in topology.placements]
        with _shared_segment(job.id, job.lot(), key, rank) as lot:
            comm = cls._create(process.device(), lot, len(members), rank, "table", options, members, topology)
            comm._foreign = foreign
            known[key, rank] = comm._connect("EI0006")
        return comm

    @classmethod
    @api_call
    def for_devices(cls, devices: Iterable[int], **options: Any) -> list[Communicator]:
        """One communicator over devices of this process: an end for each, in order."""
        process, listed = api.current(), list(devices) if isinstance(devices, Iterable) else []
        if not listed or len(set(listed)) < len(listed):
            raise bad(f"devices must be a list of distinct ids, with at least one, not {listed or devices!r:.80}")
        rank_context = process.rank_context
        lot, before, here = (
            roster.create_segment(rank_context.new_uid()),
            rank_context.thread.device,
            rank_context.job.topology.placements[rank_context.rank],
        )
        try:
            opened = [process.device(index) for index in listed]
            members = [
                (roster.pack_who(rank_context.job.id, rank_context.rank), here._replace(device=device.physical_id))
                for device in opened
            ]
            return [
                cls._create(process.device(device.id), lot, len(opened), rank, "devices", options, members)._connect(
                    None
                )
                for rank, device in enumerate(opened)
            ]
        finally:
            rank_context.thread.device = before

    @api_call
    def split(self, ranks: Iterable[int], **options: Any) -> Communicator:
        """A communicator of these ranks, in this order. They alone call it, and it waits for none of them."""
        comm_state = self.checked_state()
        chosen = [
            arguments.rank_of("split", "each rank", rank, self.size)
            for rank in (ranks if isinstance(ranks, Iterable) else [-1])
        ]
        if self._is_sub:
            raise EmuError("a sub-communicator cannot be split again; split its parent", HcclCode.NOT_SUPPORT)
        if len(set(chosen)) < len(chosen) or self.rank not in chosen:
            raise bad(f"split: {chosen!r:.80} must be distinct ranks that include the caller's, {self.rank}")
        key, everyone = (comm_state.roster.uid, options.get("name"), *chosen), comm_state.members()
        members, options = [everyone[rank] for rank in chosen], {**self._options, "name": None, **options}
        with _shared_segment(comm_state.roster.uid.job, comm_state.lot, key, self.rank) as lot:
            name = f"{self.name[:40]}_sub_{'_'.join(map(str, chosen[:4]))}{'_etc' * (len(chosen) > 4)}"
            if (number := _registry().made[key, self.rank]) > 1:
                name += f"#{number}"
            comm = self._create(
                comm_state.device,
                lot,
                len(chosen),
                chosen.index(self.rank),
                name,
                options,
                members,
                comm_state.topology,
            )
        comm._is_sub, comm._foreign = True, api.current().hold(comm_state.roster.uid.job)
        return comm._connect(None)

    @api_call
    def destroy(self) -> None:
        """Wait for the calls that this rank has enqueued, and give back all that the communicator holds."""
        if self.rank_context.refusal:
            return
        comm_state, collectives, transfers = self.checked_parts()
        site = self.rank_context.strings.caller()
        for order in (collectives.order, *transfers.orders.values()):
            order.finish(site)
        comm_state.finish_work()
        if not comm_state.mark_destroyed():  # another thread, or a handler, was first
            return
        try:
            comm_state.release()  # it raises the errors of HCOMM's own threads
        finally:
            self.forget()
            comm_state.leave()
            collectives.staged.destroy()
            comm_state.explain_mismatch = lambda: None  # the only cycle
            if self._foreign:
                self._foreign.leave()

    @classmethod
    def _create(
        cls, device: Device, lot: ParkingLot, size: int, rank: int, name: str, options: dict[str, Any],
        members: Sequence[tuple[int, Placement]] | None, like: Topology | None = None,
    ) -> Communicator:  # fmt: skip
        """``members`` are known in advance unless they meet by root info. ``like`` gives the chip."""
        if unknown := options.keys() - {*_OPTIONS}:
            raise bad(f"a communicator's options are {', '.join(_OPTIONS)}, not {min(unknown)}")
        config = Config.resolve(**{key: value for key, value in options.items() if key != "name"})
        comm_state = CommState(device, lot, size, rank, checked_name(options.get("name")) or name, config)
        if like:
            comm_state.soc, comm_state.has_pods = like.soc, like.has_pods
        comm_state.introduce(members)
        comm = cls(comm_state)
        comm._options = options
        placement = (
            members[rank][1]
            if members
            else comm_state.rank_context.job.topology.placements[comm_state.rank_context.rank]
        )
        comm_state.join(placement._replace(device=device.physical_id))
        return comm

    def _connect(self, code: str | None) -> Communicator:
        """Wait for the others, unless there is no ``code`` for the timeout, and make the transport."""
        comm_state, collectives, _ = self.checked_parts()
        try:
            if code:
                comm_state.connect(code)
            collectives.build_transport()
        except BaseException:
            with contextlib.suppress(EmuError):
                comm_state.withdraw()
                self.destroy()
            raise
        return self

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size} in communicator {self.name!r}>"


@contextlib.contextmanager
def _shared_segment(job: int, guard: Mutex, key: object, rank: int) -> Iterator[ParkingLot]:
    """The segment of the next communicator that ``key`` describes. Whichever member is first makes it."""
    made = _registry().made
    with _registry().lock:
        made[key, rank] += 1
        ident = roster.ident_of(key, made[key, rank])
    uid = Uid(job, 0x80000000 | ident >> 32, ident & 0xFFFFFFFF)
    with api.current().rank_context.holding(guard):
        try:
            lot = roster.open_segment(uid)
        except MissingName:
            lot = roster.create_segment(uid)
    try:
        yield lot
    except BaseException:
        image = roster.RosterCopy.read(uid)
        if not image or image.header[roster.JOINED] < len(image.rows):  # the others still expect us at this one
            with _registry().lock:
                made[key, rank] -= 1
        raise


class _AllRanks(Sequence[tuple[int, Placement]]):
    """Only the first to come lists them, so that the work of a large job does not grow with its square."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __len__(self) -> int:
        return self._job.size

    def __getitem__(self, rank: Any) -> Any:
        return roster.pack_who(self._job.id, rank), self._job.topology.placements[rank]


@api_call
def world(**options: Any) -> Communicator:
    """The communicator of all the job's ranks. The first call blocks until every rank has made it."""
    process = api.current()
    registry = _registry()
    job = process.rank_context.job
    rank = process.rank_context.rank
    with contextlib.ExitStack() as stack:
        with registry.lock:
            comm = registry.current.get("world")
            if comm is None or comm.parts is None:
                lot = stack.enter_context(_shared_segment(job.id, job.lot(), "world", rank))
                comm = Communicator._create(process.device(), lot, job.size, rank, "world", options, _AllRanks(job))
                registry.current["world"] = comm
            elif options and options != comm._options:
                raise bad("emu.world() was already made with other options; destroy it first, or use split()")
        return comm._connect("EI0015")  # every caller waits for the other ranks, and none holds the lock meanwhile
