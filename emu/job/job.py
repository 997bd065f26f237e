"""The job's shared table: its settings, and one row per rank."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import shlex
import sys
import time
from enum import IntEnum
from typing import Any

from emu.errors import AclCode, EmuError
from emu.ipc import files, janitor
from emu.ipc.names import EVIDENCE, MissingName, Uid, c_string, explain
from emu.ipc.namespace import Namespace, job_file
from emu.ipc.parking import ParkingLot
from emu.ipc.segment import Segment
from emu.job.identity import Identity
from emu.job.settings import Settings, topology_for
from emu.topology.model import Topology

_LAYOUT = 3  # the version of everything in shared memory; the processes of one job must agree on it
_DESCRIPTION = slice(128, 8192)  # JSON, written once before anybody joins
_FIRST_ROW_WORD = _DESCRIPTION.stop // 8

_LAUNCHER_LEASE = 0
DIAGNOSIS_LEASE = 1  # held by the one rank that is diagnosing a hang
_FIRST_RANK_LEASE = 2


class JobWord(IntEnum):
    """The job's own words."""

    ROUNDS = 0  # completed exchanges; this word and the next change only under the job's parking lot
    EXCHANGE_BYTES = 1
    VERDICTS = 2  # changes whenever a verdict is added to the job events
    LAST_WATCH = 3  # without a launcher: when a rank last looked for hangs
    STACK_REQUEST = 4  # changes when the ranks' stacks are wanted


class RankWord(IntEnum):
    """A rank's words. Each has one writer, and reads as 0 until it is known."""

    STATE = 0
    PID = 1
    PID_NAMESPACE = 2
    AGENT = 3  # serial of the semaphore that wakes the rank's agent thread
    LEFT_AT = 4
    ARRIVED = 5  # the last exchange that the rank entered, counted from 1
    STACK_ANSWER = 6  # the last STACK_REQUEST that the rank answered
    # Written by the launcher:
    CHILD_PID = 7
    ENDED_AT = 8
    WAIT_STATUS = 9


_ROW_WORDS = 16


class Membership(IntEnum):
    """The values of ``RankWord.STATE``."""

    ABSENT = 0
    JOINED = 1
    LEFT = 2
    FAILED = 3


class Job:
    """One process's handle on a job, as its launcher, one of its ranks, or an observer.

    It owns a mapping of the job's table, and the ``Namespace`` that keeps the job alive. Any thread may use it: its
    attributes never change, and ``JobWord`` and ``RankWord`` say who may write each word.
    """

    def __init__(self, space: Namespace) -> None:
        self.namespace = space
        self.id = space.job
        self._segment = Segment.open(job_file(self.id), lasting=True)
        self.words = self._segment.words
        description = _parse_description(bytes(self._segment.bytes[_DESCRIPTION]))
        if description.get("layout") != _LAYOUT:
            raise EmuError(f"job {self.id:08x} runs another version of hccl-emu", AclCode.RT_FEATURE_NOT_SUPPORT)
        self.size: int = description["size"]
        self.name: str = description["name"]
        self.command: str = description["command"]
        self.started_at: int = description["started_at"]
        self.launcher_pid: int = description["launcher_pid"]  # 0 without a launcher
        self.settings: Settings = description["settings"]
        self.topology = _parse_topology(files.read(self.file("topology")))

    @classmethod
    def start(cls, size: int, settings: Settings, *, command: str, launcher: bool) -> Job:
        """Create a job with a fresh id."""
        while True:
            job = int.from_bytes(os.urandom(4), "little")
            new_job = _NewJob(job, name="", size=size, settings=settings, command=command, launcher=launcher)
            space = Namespace.enter(job, new_job.populate)
            if new_job.was_created:
                break
            space.leave()  # the id is a live job's
        if launcher:
            space.take_lease(_LAUNCHER_LEASE)
        return cls(space)

    @classmethod
    def join(cls, who: Identity) -> Job:
        """Enter the job that ``who`` names, creating it if no launcher has."""
        command = shlex.join(sys.argv)
        if who.job is None:
            job = cls.start(1, Settings.from_environment(os.environ), command=command, launcher=False)
            janitor.start(job.id)
            return job
        new_job = None
        if not who.launched:
            settings = Settings.from_environment(os.environ)
            new_job = _NewJob(who.job, who.name, who.size, settings, command, launcher=False)
        try:
            job = cls(Namespace.enter(who.job, new_job.populate if new_job else None))
        except MissingName:
            raise EmuError(f"emurun started this process for job {who.name}, which has ended") from None
        if new_job and new_job.was_created:
            janitor.start(job.id)
        if job.size != who.size:
            job.namespace.leave()
            raise EmuError(f"job {who.name!r} has {job.size} ranks, but this process was told of {who.size}")
        return job

    @classmethod
    def observe(cls, job: int) -> Job:
        """Look at a live job without keeping it alive."""
        space = Namespace(job)
        if not space.in_use():
            raise MissingName(job_file(job))
        return cls(space)

    @functools.cached_property
    def everyone(self) -> frozenset[int]:
        return frozenset(range(self.size))

    @property
    def ends_at_first_error(self) -> bool:
        """Whether a launcher ends the job at a proved hang. Otherwise the waits end with an error."""
        return bool(self.launcher_pid) and not self.settings.keep_going

    def row(self, rank: int) -> memoryview:
        """A rank's words, to be indexed by ``RankWord``."""
        start = _FIRST_ROW_WORD + rank * _ROW_WORDS
        return self.words[start : start + _ROW_WORDS]

    def column(self, field: RankWord) -> list[int]:
        """One word of every rank."""
        return self.words[_FIRST_ROW_WORD + field :: _ROW_WORDS].tolist()

    def claim(self, rank: int) -> None:
        """Become ``rank``. Each rank is claimed once in a job's life."""
        row = self.row(rank)
        if not self.namespace.take_lease(lease_of(rank)) or row[RankWord.STATE] != Membership.ABSENT:
            self.namespace.leave()
            holder = f"pid {row[RankWord.PID]}" if row[RankWord.PID] else "another process"
            name = self.name or f"{self.id:08x}"
            raise EmuError(
                f"rank {rank} of job {name!r} was already claimed by {holder}. Give each "
                "process its own RANK (and WORLD_SIZE), or unset EMU_JOB to give this one a job of its own"
            )
        row[RankWord.PID] = os.getpid()
        row[RankWord.PID_NAMESPACE] = pid_namespace()

    def is_alive(self, rank: int) -> bool:
        """Whether a process has claimed ``rank``, and has neither left nor died."""
        return self.namespace.is_leased(lease_of(rank))

    def launcher_is_alive(self) -> bool:
        return self.namespace.is_leased(_LAUNCHER_LEASE)

    def exchange_lot(self) -> ParkingLot:
        """The parking lot that guards exchanges."""
        return ParkingLot.open(_lot_id(self.id), lasting=True)

    def file(self, what: str, job: int | None = None) -> str:
        """The name of one of this job's evidence files, or another job's."""
        return _evidence_file(self.id if job is None else job, what)


# The two parsers are cached, so that forked ranks inherit the launcher's results and do not work them out again.


@functools.lru_cache(maxsize=4)
def _parse_description(data: bytes) -> dict[str, Any]:
    description: dict[str, Any] = json.loads(c_string(data) or "{}")
    if description.get("layout") == _LAYOUT:
        description["settings"] = Settings(**description["settings"])
    return description


@functools.lru_cache(maxsize=4)
def _parse_topology(data: bytes) -> Topology:
    topology = Topology.loads(data)
    assert topology.devices_per_server  # a cached property: work it out before the fork
    return topology


def _evidence_file(job: int, what: str) -> str:
    return f"{EVIDENCE}{job:08x}-{what}"


def lease_of(rank: int) -> int:
    return _FIRST_RANK_LEASE + rank


def pid_namespace() -> int:
    """The id of this process's pid namespace. A pid means the same only to processes in the same namespace."""
    return os.stat("/proc/self/ns/pid").st_ino


def _lot_id(job: int) -> Uid:
    return Uid(job, 0xFFFFFFFF, 0)


@dataclasses.dataclass
class _NewJob:
    """What a job's files are filled with, if this process turns out to be the one that creates them."""

    job: int
    name: str
    size: int
    settings: Settings
    command: str
    launcher: bool
    was_created: bool = False

    def populate(self, fd: int) -> None:
        description = {
            "layout": _LAYOUT,
            "size": self.size,
            # The name and the command are cut so that they fit even when every character is escaped.
            "name": self.name[:80],
            "command": self.command[:200],
            "started_at": time.monotonic_ns(),
            "launcher_pid": os.getpid() if self.launcher else 0,
            "settings": dataclasses.asdict(dataclasses.replace(self.settings, rank_table=None)),
        }
        text = json.dumps(description).encode()
        self.settings.check_size(self.size)
        topology = topology_for(self.settings, self.size)
        try:
            os.posix_fallocate(fd, 0, 8 * (_FIRST_ROW_WORD + self.size * _ROW_WORDS))
        except OSError as error:
            raise explain(error, "a job") from None
        files.write(job_file(self.job), text, _DESCRIPTION.start)
        files.write(_evidence_file(self.job, "topology"), topology.dumps())
        ParkingLot.create(_lot_id(self.job), lasting=True)
        self.was_created = True
