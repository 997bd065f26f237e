"""Which job and rank a process is, from its environment."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from emu.errors import AclCode, EmuError
from emu.topology.model import MAX_RANKS, Placement


class Identity(NamedTuple):
    job: int | None  # None: a job of its own
    name: str = ""
    rank: int = 0
    size: int = 1
    launched: bool = False  # by emurun, which has created the job


class _Starter(NamedTuple):
    """The variables that one kind of launcher sets."""

    name: str
    rank: str
    size: str
    needs: tuple[str, ...]  # without any of these, it names no job
    also: tuple[str, ...] = ()  # these further tell its jobs apart
    local_size: str = ""


_STARTERS = (
    _Starter(
        "torchrun", "RANK", "WORLD_SIZE", ("MASTER_PORT",),
        ("MASTER_ADDR", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"), "LOCAL_WORLD_SIZE",
    ),
    _Starter(
        "mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
        ("PMIX_SERVER_URI2",), "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Starter("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_STEP_ID",), ("SLURM_JOB_ID",)),
    _Starter("by hand", "RANK_ID", "RANK_SIZE", ()),
)  # fmt: skip


def job_id(name: str) -> int:
    """The id of a named job. Users' text never becomes part of a POSIX name."""
    return zlib.crc32(os.fsencode(f"{os.geteuid()}:{name}"))


def rank_environment(job: int, rank: int, placements: Sequence[Placement]) -> dict[str, str]:
    """What emurun tells a rank."""
    size, placement = len(placements), placements[rank]
    local_rank = sum(other.server == placement.server for other in placements[max(0, rank - 64) : rank])
    return {
        "EMU_JOB": f"{job:08x}",
        "EMU_LAUNCHED_JOB": f"{job:08x}",
        "RANK": str(rank),
        "RANK_ID": str(rank),
        "WORLD_SIZE": str(size),
        "RANK_SIZE": str(size),
        "LOCAL_RANK": str(local_rank),
        "ASCEND_DEVICE_ID": str(placement.device),
    }


def identify(environ: Mapping[str, str]) -> Identity:
    name = environ.get("EMU_JOB", "")
    for starter in _STARTERS:
        if not (environ.get(starter.rank) and environ.get(starter.size)):
            continue
        if name and name == environ.get("EMU_LAUNCHED_JOB"):
            return Identity(int(name, 16), name, *_place(starter, environ), launched=True)
        if name:
            return Identity(job_id(name), name, *_place(starter, environ))
        if marks := [environ[variable] for variable in starter.needs if environ.get(variable)]:
            rank, size = _place(starter, environ)
            if environ.get(starter.local_size, str(size)) != str(size) or (
                starter.name == "slurm" and environ.get("SLURM_STEP_NUM_NODES", "1") != "1"
            ):
                raise EmuError(
                    f"{starter.name} spread this job over several machines, but its ranks must share one /dev/shm",
                    AclCode.FEATURE_NOT_SUPPORT,
                )
            extras = [environ.get(variable, "") for variable in starter.also]
            return Identity(job_id(" ".join([starter.name, *marks, *extras])), f"{starter.name}:{marks[0]}", rank, size)
    return Identity(job_id(name) if name else None, name)


def _place(starter: _Starter, environ: Mapping[str, str]) -> tuple[int, int]:
    try:
        rank, size = int(environ[starter.rank]), int(environ[starter.size])
    except ValueError:
        rank = size = 0
    if not 0 <= rank < size <= MAX_RANKS:
        raise EmuError(
            f"{starter.rank}={environ[starter.rank]!r} and {starter.size}={environ[starter.size]!r} name no rank: "
            f"expected whole numbers with 0 <= {starter.rank} < {starter.size} <= {MAX_RANKS}"
        )
    return rank, size
