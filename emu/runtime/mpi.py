"""Noticing an MPI program that emurun has started. Each of its processes would be an MPI job of one rank."""

import ctypes
import sys

from emu.errors import AclCode, EmuError
from emu.ipc import libc
from emu.job.job import Job, RankWord


def refuse_singleton(job: Job, rank: int) -> None:
    """Without this, such a job would pass, and would have tested no communication."""
    if job.world_size > 1 and _has_started_mpi():
        job.row(rank)[RankWord.PID] = 0  # it never was that rank
        job.namespace.leave()
        command = job.command if job.command.split()[0].rpartition(".")[2] != "py" else f"python {job.command}"
        raise EmuError(
            f"this program has started MPI, and under emurun each of its {job.world_size} processes would be "
            f"rank 0 of 1 there. Start it with: emurun mpirun -n {job.world_size} {command}",
            AclCode.RT_FEATURE_NOT_SUPPORT,
        )


def _has_started_mpi() -> bool:
    if mpi4py := sys.modules.get("mpi4py.MPI"):
        return bool(mpi4py.Is_initialized())
    answer = ctypes.c_int()
    if ask := getattr(libc.quick, "MPI_Initialized", None):
        ask(ctypes.byref(answer))
    return bool(answer.value)
