"""Noticing an MPI program that emurun has started. Each of its processes would be an MPI job of one rank."""

import ctypes
import os

from emu.errors import AclCode, EmuError
from emu.job.job import Job

_LIBRARIES = ("libmpi.so.40", "libmpi.so.12", "libmpich.so.12")  # Open MPI's and MPICH's


def refuse_singleton(job: Job) -> None:
    """Without this, such a job would pass, and would have tested no communication."""
    if job.size > 1 and any(map(_is_initialized, _LIBRARIES)):
        job.namespace.leave()
        command = job.command if job.command.split()[0].rpartition(".")[2] != "py" else f"python {job.command}"
        raise EmuError(
            f"this program has started MPI, and under emurun each of its {job.size} processes would be rank 0 of 1 "
            f"there. Start it with: mpirun -n {job.size} {command}",
            AclCode.RT_FEATURE_NOT_SUPPORT,
        )


def _is_initialized(name: str) -> bool:
    try:
        library = ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return False
    answer = ctypes.c_int()
    library.MPI_Initialized(ctypes.byref(answer))
    return bool(answer.value)
