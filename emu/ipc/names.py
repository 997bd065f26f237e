"""Unique ids, and the POSIX names made from them.

Every name is a prefix followed by the job's id, so a job's objects can be found, and removed, by name alone.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import posix_ipc

from emu.errors import AclCode, EmuError

SHM_DIR = "/dev/shm"

# The LLT stub's prefixes.
SEMAPHORE = "hccl-sem-"
MUTEX = "hccl-mutex-"
EVENT = "hccl-event-"
DEVICE_MEMORY = "hccl-dmem-"
NOTIFY = "hccl-notify-stub-"
# The emulator's own prefixes.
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
        self._job = job
        self._rank = rank
        # A job that is restarted under the same name must not repeat the ids in its earlier keys.
        self._serials = itertools.count(int.from_bytes(os.urandom(4), "little") >> 1)

    def __call__(self) -> Uid:
        return Uid(self._job, self._rank, next(self._serials) & 0xFFFFFFFF)


class MissingName(EmuError):
    """No object has this name."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} does not exist in {SHM_DIR}")


class OutOfDescriptors(EmuError):
    """The process or the machine can open no more files. That says nothing about the object that was wanted."""


def path_of(name: str) -> str:
    return f"{SHM_DIR}/{name}"


def c_string(field: bytes) -> str:
    """The text of a NUL-padded field."""
    return field.partition(b"\0")[0].decode(errors="ignore")


def explain(error: OSError, what: str, *, verb: str = "allocate") -> EmuError:
    """Turn the failure to make, grow or use ``what`` into an error that names the limit and how to raise it."""
    kind = EmuError
    reason = error.strerror or str(error)
    if error.errno == errno.ENOSPC:
        usage = os.statvfs(SHM_DIR)
        free_mib = usage.f_bavail * usage.f_frsize / 2**20
        total_mib = usage.f_blocks * usage.f_frsize / 2**20
        reason = (
            f"{SHM_DIR} is full ({free_mib:.1f} of {total_mib:.1f} MiB free). In Docker, give the container more with "
            "--shm-size, such as --shm-size=8g; 'emu clean' removes what dead jobs left"
        )
    elif error.errno == errno.EMFILE:
        kind = OutOfDescriptors
        reason += "; raise ulimit -n"
    elif error.errno == errno.ENFILE:
        kind = OutOfDescriptors
        reason += "; raise the sysctl fs.file-max"
    elif error.errno == errno.ENOMEM:
        reason += "; check free memory, ulimit -v and vm.max_map_count"
    return kind(f"cannot {verb} {what}: {reason}", AclCode.RT_MEMORY_ALLOCATION)


@contextlib.contextmanager
def explaining_posix_ipc(name: str, *, exclusive: bool) -> Iterator[None]:
    """Explain posix_ipc's failure to open ``name``. ``exclusive`` says that the name had to be new."""
    try:
        yield
    except posix_ipc.ExistentialError:
        if exclusive:
            raise explain(OSError(errno.EEXIST, "the name is taken"), name) from None
        raise MissingName(name) from None
    except posix_ipc.PermissionsError:
        raise explain(OSError(errno.EACCES, "permission denied; it belongs to another user"), name) from None
    except MemoryError:
        raise explain(OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), name) from None
    except OSError as error:
        raise explain(_with_errno(error), name) from None


def _with_errno(error: OSError) -> OSError:
    """posix_ipc reports EMFILE and ENFILE in its own words, and without the number."""
    if error.errno is None:
        for words, code in (("maximum number of files", errno.EMFILE), ("system limit", errno.ENFILE)):
            if words in str(error):
                return OSError(code, os.strerror(code))
    return error
