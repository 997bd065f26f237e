"""Which job and rank a process is, from its environment."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from emu.errors import AclCode, EmuError
from emu.topology.model import DEVICES_PER_SERVER, MAX_RANKS, Placement


class Identity(NamedTuple):
    """The job that a process belongs to, and its rank there."""

    job: int | None  # None: a job of its own
    name: str = ""
    rank: int = 0
    size: int = 1
    launched: bool = False  # by emurun, which has created the job


class _Launcher(NamedTuple):
    """The names of the variables that one kind of launcher sets."""

    name: str
    rank: str
    size: str
    job_names: tuple[str, ...] = ()  # unless one of these is set, the variables name no job
    job_details: tuple[str, ...] = ()  # these further tell the launcher's jobs apart
    local_size: str = ""  # the number of ranks on this machine
    machines: str = ""  # the number of machines


_LAUNCHERS = (
    _Launcher(
        "torchrun",
        rank="RANK",
        size="WORLD_SIZE",
        job_names=("MASTER_PORT",),
        job_details=("MASTER_ADDR", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
        local_size="LOCAL_WORLD_SIZE",
    ),
    _Launcher(
        "mpirun",
        rank="OMPI_COMM_WORLD_RANK",
        size="OMPI_COMM_WORLD_SIZE",
        job_names=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
        job_details=("PMIX_SERVER_URI2",),
        local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Launcher(
        "slurm",
        rank="SLURM_PROCID",
        size="SLURM_STEP_NUM_TASKS",
        job_names=("SLURM_STEP_ID",),
        job_details=("SLURM_JOB_ID",),
        machines="SLURM_STEP_NUM_NODES",
    ),
    _Launcher("by hand", rank="RANK_ID", size="RANK_SIZE"),
)


def job_id(name: str) -> int:
    """The id of a named job. Users' text never becomes part of a POSIX name."""
    return zlib.crc32(os.fsencode(f"{os.geteuid()}:{name}"))


def rank_environment(job: int, rank: int, placements: Sequence[Placement]) -> dict[str, str]:
    """The variables that emurun sets for a rank."""
    size = len(placements)
    placement = placements[rank]
    neighbours = placements[max(0, rank - DEVICES_PER_SERVER) : rank]  # a server's ranks are consecutive
    local_rank = sum(other.server == placement.server for other in neighbours)
    return {
        "EMU_JOB": f"{job:08x}",
        "EMU_LAUNCHED_JOB": f"{job:08x}",
        "RANK": str(rank),
        "RANK_ID": str(rank),
        "WORLD_SIZE": str(size),
        "RANK_SIZE": str(size),
        "LOCAL_RANK": str(local_rank),
        "ASCEND_DEVICE_ID": str(placement.device),
        "DEVICE_ID": str(placement.device),
    }


def identify(environ: Mapping[str, str]) -> Identity:
    """The first launcher whose variables are set decides the rank. ``EMU_JOB``, if set, decides the job."""
    name = environ.get("EMU_JOB", "")
    for launcher in _LAUNCHERS:
        if not (environ.get(launcher.rank) and environ.get(launcher.size)):
            continue
        job_names = [environ[variable] for variable in launcher.job_names if environ.get(variable)]
        if not name and not job_names:
            continue
        rank, size = _rank_and_size(launcher, environ)
        if name and name == environ.get("EMU_LAUNCHED_JOB"):
            return Identity(int(name, 16), name, rank, size, launched=True)
        if name:
            return Identity(job_id(name), name, rank, size)
        _check_one_machine(launcher, environ, size)
        details = [environ.get(variable, "") for variable in launcher.job_details]
        job = job_id(" ".join([launcher.name, *job_names, *details]))
        return Identity(job, f"{launcher.name}:{job_names[0]}", rank, size)
    return Identity(job_id(name) if name else None, name)


def _check_one_machine(launcher: _Launcher, environ: Mapping[str, str], size: int) -> None:
    if environ.get(launcher.local_size, str(size)) != str(size) or environ.get(launcher.machines, "1") != "1":
        raise EmuError(
            f"{launcher.name} spread this job over several machines, but its ranks must share one /dev/shm",
            AclCode.RT_FEATURE_NOT_SUPPORT,
        )


def _rank_and_size(launcher: _Launcher, environ: Mapping[str, str]) -> tuple[int, int]:
    with contextlib.suppress(ValueError):
        rank = int(environ[launcher.rank])
        size = int(environ[launcher.size])
        if 0 <= rank < size <= MAX_RANKS:
            return rank, size
    raise EmuError(
        f"{launcher.rank}={environ[launcher.rank]!r} and {launcher.size}={environ[launcher.size]!r} name no rank: "
        f"expected whole numbers with 0 <= {launcher.rank} < {launcher.size} <= {MAX_RANKS}"
    )
