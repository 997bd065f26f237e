"""The launcher's processes: starting them, reading their pipes, reaping them, and ending all that they started."""

from __future__ import annotations

import _signal
import contextlib
import fcntl
import gc
import os
import resource
import select
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_ulong
from typing import TYPE_CHECKING, Any, NoReturn

from emu.errors import EmuError
from emu.ipc import libc
from emu.launch.output import STDERR, STDOUT, Output

if TYPE_CHECKING:
    import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_TIOCNOTTY = 0x5422
_SPARE_FDS = 32
_LINGER, _TERM_GRACE = 0.3, 1.0


class Children:
    """A context manager: on leaving, no process that it started is alive, nor any that those started."""

    def __init__(self, size: int, output: Output, on_exit: Callable[[int, int], None], debug_rank: int | None) -> None:
        self._debug_rank = debug_rank
        # A rank is exempt from job control, so in the background it would take what is typed for the shell.
        is_behind = libc.quick.tcgetpgrp(0) not in (-1, os.getpgrp())
        self._reader = 0 if debug_rank is None and not is_behind else debug_rank
        self.running: dict[int, int] = {}  # rank by pid
        self.stop_signal = 0  # the first one that the launcher got
        self.output_error: OSError | None = None
        self._output = output
        self._on_exit = on_exit
        self._limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = self._limits[1] - len(os.listdir("/proc/self/fd")) - _SPARE_FDS
        if size > room:
            raise EmuError(f"{size} ranks need about {size + _SPARE_FDS} descriptors; raise ulimit -n")
        self.merges_stderr = 2 * size > room
        self._pipes: dict[int, tuple[int, int]] = {}  # rank and its descriptor, by ours
        self._own_fds: list[tuple[int, int]] = []
        self._poll = select.poll()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Children:
        # A shell can leave us children that are not ours to end: emurun ... > >(tee log).
        self._strangers = set(_descendants(set()))
        libc.quick.prctl(_PR_SET_CHILD_SUBREAPER, c_ulong(1))  # orphans stay in our tree
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._limits[1], self._limits[1]))
        self._wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poll.register(self._wakeup, select.POLLIN)
        self._own(self._wakeup, self._wakeup_writer)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        for number in (*_STOP_SIGNALS, signal.SIGCHLD, signal.SIGTSTP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._handlers[number] = _signal.signal(number, self._on_signal)
        gc.freeze()  # a child's collector then leaves the shared pages alone
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.end_all()
        finally:
            self._restore_process()

    def start(self, rank: int, enter: Callable[[], NoReturn], environment: Mapping[str, str]) -> int:
        launcher = os.getpid()
        out = os.pipe()
        err = out if self.merges_stderr else os.pipe()
        for fd, (reader, _) in {STDERR: err, STDOUT: out}.items():
            self._pipes[reader] = (rank, fd)
            self._own(reader)
            self._poll.register(reader, select.POLLIN)
            os.set_blocking(reader, False)
        mask = _signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)  # until the child has its own handlers
        try:
            pid = os.fork()
            if pid == 0:
                try:
                    self._become_rank(launcher, rank, out[1], err[1])
                    os.environ.update(environment)
                    _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                    enter()
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)  # never back into the launcher's code
        except OSError as error:
            raise EmuError(f"cannot start rank {rank}: {error.strerror}; check ulimit -u and free memory") from None
        finally:
            _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for writer in {out[1], err[1]}:
                os.close(writer)
        self.running[pid] = rank
        return pid

    def _own(self, *fds: int) -> None:
        """Keep our descriptors as ranges, so that each rank can close them all in a few calls."""
        for fd in fds:
            touching = [each for each in self._own_fds if each[0] - 1 <= fd <= each[1] + 1]
            ends = [fd, *(end for each in touching for end in each)]
            self._own_fds = [*(each for each in self._own_fds if each not in touching), (min(ends), max(ends))]

    def _become_rank(self, launcher: int, rank: int, out: int, err: int) -> None:
        libc.quick.prctl(_PR_SET_PDEATHSIG, c_ulong(signal.SIGKILL))
        if os.getppid() != launcher:
            os._exit(1)
        if rank != self._debug_rank:
            _leave_terminal()
            os.dup2(out, STDOUT)
            os.dup2(err, STDERR)
        for fd in {out, err}:
            os.close(fd)
        self._restore_process()
        if rank != self._reader:
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), 0)

    def _restore_process(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)  # the wrapper's enums would have each fork copy dozens of pages
        for first, last in self._own_fds:
            os.closerange(first, last + 1)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._debug_rank in self.running.values():
            return  # that rank got it too, and its debugger may want it
        if number in _STOP_SIGNALS:
            self.stop_signal = self.stop_signal or number
        elif number == signal.SIGTSTP:  # Ctrl-Z
            self._signal_all(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._signal_all(signal.SIGCONT)

    def pump(self, timeout: float) -> None:
        """Pass output on and reap ranks; block for up to ``timeout`` seconds if there is nothing to do."""
        ready = self._poll.poll(max(0.0, timeout) * 1000)
        for fd, _ in ready:
            if fd == self._wakeup:
                os.read(fd, 65536)
                self._reap()
            else:
                self._read(fd)
        if not ready:
            with self._guarding_output():
                self._output.idle()

    def _read(self, fd: int) -> bool:
        """Whether there may be more."""
        try:
            data = os.read(fd, 65536)
        except BlockingIOError:
            return False
        with self._guarding_output():
            self._output.write(*self._pipes[fd], data)
        if not data:
            self._poll.unregister(fd)
            del self._pipes[fd]
            self._own_fds = [part for first, last in self._own_fds for part in _without(first, last, fd)]
            os.close(fd)
        return bool(data)

    @contextlib.contextmanager
    def _guarding_output(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.output_error = self.output_error or error

    def _reap(self) -> bool:
        """Whether we still have children."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self.running:
                self._on_exit(self.running.pop(pid), status)

    def end_all(self) -> None:
        if not self.running:
            self._await_end(_LINGER)  # what the ranks left behind may be about to finish
        if self._signal_all(signal.SIGTERM, signal.SIGCONT) and not self._await_end(_TERM_GRACE):
            while self._signal_all(signal.SIGKILL) and not self._await_end(0.05):
                pass
        for fd in list(self._pipes):
            while self._read(fd):
                pass

    def _await_end(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._reap() and (self.running or _descendants(self._strangers)):
            if time.monotonic() > deadline:
                return False
            self.pump(0.02)
        return True

    def _signal_all(self, *numbers: int) -> bool:
        """Whether any process got them."""
        reached = False
        for process in _descendants(self._strangers):
            reached |= _send(process, numbers)
        return reached


def _leave_terminal() -> None:
    """So as not to get the terminal's Ctrl-C, yet be allowed to read from it.

    A new session would do that too. But Linux schedules each session as a group, which slows every switch between
    ranks, and makes ``nice`` do nothing.
    """
    os.setpgid(0, 0)
    if (terminal := libc.quick.open(b"/dev/tty", os.O_RDONLY | os.O_NONBLOCK)) >= 0:
        fcntl.ioctl(terminal, _TIOCNOTTY)
        os.close(terminal)


def _without(first: int, last: int, fd: int) -> list[tuple[int, int]]:
    parts = [(first, min(last, fd - 1)), (max(first, fd + 1), last)]
    return [(start, end) for start, end in parts if start <= end]


def _send(process: psutil.Process, numbers: Sequence[int]) -> bool:
    import psutil

    try:
        for number in numbers:
            process.send_signal(number)  # it checks that the pid was not reused
    except psutil.Error:
        return False
    return True


def _descendants(strangers: set[psutil.Process]) -> list[psutil.Process]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    import psutil  # a job that ends well has no use for it

    spared = set(strangers)
    for stranger in strangers:
        with contextlib.suppress(psutil.Error):
            spared.update(stranger.children(recursive=True))
    return [process for process in psutil.Process().children(recursive=True) if process not in spared]
