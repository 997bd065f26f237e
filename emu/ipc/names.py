"""Unique ids, and the POSIX names made from them.

Every name is a prefix followed by the job's id, so a job's objects can be found, and removed, by name alone.
"""

from __future__ import annotations

import errno
import itertools
import os
import re
from typing import NamedTuple

from emu.errors import AclCode, EmuError

SHM_DIR = "/dev/shm"

# The LLT stub's prefixes.
SEMAPHORE = "hccl-sem-"
MUTEX = "hccl-mutex-"
EVENT = "hccl-event-"
DEVICE_MEMORY = "hccl-dmem-"
NOTIFY = "hccl-notify-stub-"
# Ours.
JOB = "hccl-job-"
COMMUNICATOR = "hccl-comm-"
EVIDENCE = "hccl-log-"

_UID = re.compile(r"([0-9a-f]{8})-([0-9a-f]{8})-([0-9a-f]{8})")


class Uid(NamedTuple):
    """Three 8-digit hex fields, as in the stub, but job, rank and counter where it has pid, time and counter."""

    job: int
    rank: int
    serial: int

    def __str__(self) -> str:
        return f"{self.job:08x}-{self.rank:08x}-{self.serial:08x}"

    @classmethod
    def find(cls, text: str) -> Uid:
        """The id inside a name or a key."""
        match = _UID.search(text)
        if match is None:
            raise EmuError(f"{text!r} holds no unique id")
        return cls(*(int(field, 16) for field in match.groups()))


class UidSource:
    """Hands out one rank's ids. Thread-safe."""

    def __init__(self, job: int, rank: int) -> None:
        self._job, self._rank = job, rank
        # A job that is restarted under the same name must not repeat the ids in its earlier keys.
        self._serials = itertools.count(int.from_bytes(os.urandom(4), "little") >> 1)

    def __call__(self) -> Uid:
        return Uid(self._job, self._rank, next(self._serials) & 0xFFFFFFFF)


class MissingName(EmuError):
    """No object has this name."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} does not exist in {SHM_DIR}")


def path_of(name: str) -> str:
    return f"{SHM_DIR}/{name}"


def c_string(field: bytes) -> str:
    """The text of a NUL-padded field."""
    return field.partition(b"\0")[0].decode(errors="ignore")


def explain(error: OSError, what: str) -> EmuError:
    """Turn the failure to make or grow ``what`` into an error that names the limit and how to raise it."""
    reason = error.strerror or str(error)
    if error.errno == errno.ENOSPC:
        space = os.statvfs(SHM_DIR)
        free, total = (blocks * space.f_frsize / 2**20 for blocks in (space.f_bavail, space.f_blocks))
        reason = (
            f"{SHM_DIR} is full ({free:.1f} of {total:.1f} MiB free). In Docker, give the container more with "
            "--shm-size, such as --shm-size=8g; 'emu clean' removes what dead jobs left"
        )
    elif error.errno == errno.EMFILE:
        reason += "; raise ulimit -n"
    elif error.errno == errno.ENOMEM:
        reason += "; check free memory, ulimit -v and vm.max_map_count"
    return EmuError(f"cannot allocate {what}: {reason}", AclCode.MEMORY_ALLOCATION)
