"""Stack dumps that ``faulthandler`` writes without the GIL: at a crash, and when another process asks with a signal.

``faulthandler`` writes to a descriptor's number, but a program may close all descriptors and open files of its own.
Three things keep a dump out of those files:

- The number is high, and ``open`` takes the lowest that is free.
- ``check_descriptor`` notices that the number no longer means the dump file, and opens the file again.
- ``request`` signals only a process that has the dump file open.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import os
import resource
import signal

from emu.ipc import files
from emu.ipc.names import path_of
from emu.job.job import Job

_SIGNAL = signal.SIGURG  # ignored by default, so it cannot kill a rank that has lost the handler
_HIGH_DESCRIPTOR = 1023  # a higher one would enlarge the kernel's table of every rank
_NO_DESCRIPTOR = 2**31 - 1  # above any limit, so a write to it fails


class _Dumper:
    """Owns this process's descriptor of its dump file, and ``faulthandler``'s use of it.

    The thread that joins the job makes it. After that only the rank's agent touches it.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        # What the program has set up for itself is left alone.
        self._on_request = signal.getsignal(_SIGNAL) == signal.SIG_DFL
        self._on_crash = not faulthandler.is_enabled()
        self.fd = self._open()
        self._point_faulthandler()

    def check(self) -> None:
        if _is_same_file(self.fd, self._name):
            return
        fd = self._open()
        if fd != self.fd:
            self.fd = fd
            self._on_crash = self._on_crash and faulthandler.is_enabled()
            self._point_faulthandler()

    def disarm(self) -> None:
        if self._on_request and signal.getsignal(_SIGNAL) == signal.SIG_DFL:
            faulthandler.unregister(_SIGNAL)
        if self._on_crash:
            faulthandler.disable()

    def _open(self) -> int:
        """A high descriptor of the dump file, or ``_NO_DESCRIPTOR`` if none is to be had."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        lowest = min(_HIGH_DESCRIPTOR, limit - 1)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            fd = files.use_briefly(self._name, flags, lambda low: fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, lowest))
        except OSError:
            return _NO_DESCRIPTOR
        # Another thread may be closing descriptors and opening files at this very moment.
        return fd if _is_same_file(fd, self._name) else _NO_DESCRIPTOR

    def _point_faulthandler(self) -> None:
        # Only the signalled thread's stack: to walk another's while it runs could crash the rank.
        if self._on_request:
            faulthandler.register(_SIGNAL, self.fd, all_threads=False)
        if self._on_crash:
            faulthandler.enable(self.fd, all_threads=False)


_dumper: _Dumper | None = None


def file_name(job: Job, rank: int) -> str:
    return job.file(f"dump-{rank}")


def arm(job: Job, rank: int) -> None:
    """Have this process dump its stack as that rank.

    Call it before starting threads: once there are several, the kernel takes milliseconds to add a high descriptor.
    """
    global _dumper
    _dumper = _Dumper(file_name(job, rank))


def descriptor() -> int:
    return _dumper.fd if _dumper else _NO_DESCRIPTOR


def check_descriptor() -> None:
    """Open the dump file again if the program has closed or replaced its descriptor. For the agent, at every tick."""
    if _dumper:
        _dumper.check()


def request(job: Job, rank: int, pid: int) -> bool:
    """Ask another process to append its main thread's stack to its dump file. False if it cannot be asked."""
    name = file_name(job, rank)
    with contextlib.suppress(OSError):  # the process has ended
        if any(_is_same_file(f"/proc/{pid}/fd/{fd}", name) for fd in reversed(os.listdir(f"/proc/{pid}/fd"))):
            os.kill(pid, _SIGNAL)
            return True
    return False


def _is_same_file(file: int | str, name: str) -> bool:
    """Whether a descriptor or a path leads to the shared-memory object of that name."""
    try:
        return os.path.samestat(os.stat(file), os.stat(path_of(name)))
    except OSError:
        return False


def _disarm_in_child() -> None:
    global _dumper
    if _dumper:
        _dumper.disarm()
        _dumper = None


os.register_at_fork(after_in_child=_disarm_in_child)
