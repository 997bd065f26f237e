"""The standard streams of a rank that emurun has not started itself, for emurun's options that concern single ranks."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from typing import NamedTuple

from emu import stdio
from emu.ipc import files, libc
from emu.ipc.names import path_of
from emu.job.identity import Identity
from emu.job.job import Job

_REQUESTS = "output-requests"


class RankPipe(NamedTuple):
    rank: int
    fd: int  # of the rank's
    reader: int


class OutputRequests:
    """The launcher's side: each line of a file of its job names a FIFO to which a rank wants to write."""

    def __init__(self, job: Job) -> None:
        self._name = job.file(_REQUESTS)
        self._offset = 0

    def take(self) -> list[RankPipe]:
        text = files.read(self._name, self._offset)
        self._offset += len(text)
        pipes = []
        for line in text.decode().splitlines():
            rank, fd, name = line.split()
            with contextlib.suppress(OSError):  # the rank then goes on writing where it did
                pipes.append(RankPipe(int(rank), int(fd), os.open(path_of(name), os.O_RDONLY | os.O_NONBLOCK)))
            files.unlink(name)
        return pipes


def connect_streams(who: Identity, job: Job, rank: int) -> None:
    """Do for this rank what its supervisor does for its own children."""
    supervisor = who.supervisor
    if supervisor is None or supervisor.size > 1:
        return
    debug_rank = job.settings.debug_rank
    if debug_rank == rank:
        _take_terminal(supervisor.pid)
        return
    if debug_rank is not None:
        os.environ["PYTHONBREAKPOINT"] = "0"
    if job.settings.collects_output:
        for fd in (1, 2):
            if _leads_to_supervisor(who, supervisor.pid, fd):
                _ask_for_pipe(job, supervisor.job, rank, fd)


def _take_terminal(supervisor: int) -> None:
    _flush()
    for fd in range(3):
        theirs = f"/proc/{supervisor}/fd/{fd}"
        if not _is_same_file(theirs, f"/proc/self/fd/{fd}") and not os.path.isfile(theirs):
            with contextlib.suppress(OSError):
                _replace(fd, os.open(theirs, (os.O_WRONLY if fd else os.O_RDONLY) | os.O_NOCTTY | os.O_NONBLOCK))
                stdio.reopen(fd)


def _leads_to_supervisor(who: Identity, supervisor: int, fd: int) -> bool:
    """False if a script has sent the stream elsewhere. A launcher, such as mpirun, passes its ranks' output on."""
    ours = f"/proc/self/fd/{fd}"
    outlets = [ours]
    if who.has_launcher and not os.path.isfile(ours) and _is_same_file(ours, f"/proc/{who.origin.slot.pid}/fd/{fd}"):
        starter = who.origin.starter
        launcher = starter.parent_pid if "proxy" in starter.name else starter.pid  # as MPICH has in between
        outlets.append(f"/proc/{launcher}/fd/{fd}")
    folder = f"/proc/{supervisor}/fd"
    pipes = [f"{folder}/{each}" for each in os.listdir(folder) if int(each) > 2]
    return any(_is_same_file(outlet, pipe) for outlet in outlets for pipe in pipes)


def _ask_for_pipe(job: Job, supervisors_job: int, rank: int, fd: int) -> None:
    name = job.file(f"output-{os.getpid()}-{fd}", supervisors_job)
    os.mkfifo(path_of(name), files.MODE)
    handle = os.open(path_of(name), os.O_PATH)  # the launcher removes the name when it has opened the FIFO
    try:
        files.write(job.file(_REQUESTS, supervisors_job), f"{rank} {fd} {name}\n".encode())
        os.kill(job.launcher_pid, signal.SIGCHLD)  # only to wake it
        while os.fstat(handle).st_nlink and job.launcher_is_alive():
            time.sleep(0.002)
        _flush()
        with contextlib.suppress(OSError):  # it has no reader
            _replace(fd, os.open(f"/proc/self/fd/{handle}", os.O_WRONLY | os.O_NONBLOCK))
    finally:
        os.close(handle)


def _replace(fd: int, new: int) -> None:
    os.set_blocking(new, True)
    os.dup2(new, fd)
    os.close(new)


def _flush() -> None:
    libc.blocking.fflush(None)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _is_same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False
