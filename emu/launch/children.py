"""The launcher's processes: starting them, reading their pipes, reaping them, and ending all that they started."""

from __future__ import annotations

import _signal
import contextlib
import gc
import os
import resource
import select
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from ctypes import c_ulong
from typing import Any, NamedTuple

from emu.errors import EmuError
from emu.ipc import libc
from emu.ipc.names import explain
from emu.ipc.processes import NewDescendants, start_order
from emu.job.variables import CONVENTIONS
from emu.launch import birth
from emu.launch.birth import Entry
from emu.launch.output import COMMAND, STDERR, STDOUT, Output
from emu.launch.parents import RankStart, SecondParent

_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_NEVER_RANKS = ("tail", "tee", "cat", "sleep", "watch", "tensorboard")
_SPARE_FDS = 32
_READS_TO_EMPTY_A_PIPE = 17  # Linux lets a program enlarge one to 1 MiB
_LINGER = 0.3  # seconds for which the processes that the ranks left behind may finish by themselves
_TERM_GRACE = 1.0  # seconds from SIGTERM to SIGKILL


class _Source(NamedTuple):
    """The writer of one of our pipes."""

    rank: int
    fd: int  # STDOUT or STDERR


class _Pipe(NamedTuple):
    reader: int
    writer: int


class _Descriptors:
    """A set of descriptors, kept as ranges so that each forked rank can close them all in a few calls."""

    def __init__(self) -> None:
        self._ranges: list[range] = []

    def add(self, fd: int) -> None:
        touching = [each for each in self._ranges if each.start - 1 <= fd <= each.stop]
        start = min([fd, *(each.start for each in touching)])
        stop = max([fd + 1, *(each.stop for each in touching)])
        self._ranges = [each for each in self._ranges if each not in touching]
        self._ranges.append(range(start, stop))

    def close(self, fd: int) -> None:
        around = next(each for each in self._ranges if fd in each)
        self._ranges.remove(around)
        self._ranges += [part for part in (range(around.start, fd), range(fd + 1, around.stop)) if part]
        os.close(fd)

    def close_all(self) -> None:
        for each in self._ranges:
            os.closerange(each.start, each.stop)


class Children:
    """The ranks' processes and pipes, and the launcher's signal handlers. For the launcher's only thread.

    It is a context manager. On leaving, no process that it started is alive, nor any that those started, except for
    those that ``spare_leftovers`` has let go.
    """

    def __init__(
        self,
        size: int,
        output: Output,
        on_exit: Callable[[int, int], None],
        debug_rank: int | None,
        second_parent: SecondParent | None,
    ) -> None:
        self._debug_rank = debug_rank
        self._second_parent = second_parent
        # A rank is exempt from job control, so in the background it would take what is typed for the shell.
        in_background = libc.quick.tcgetpgrp(0) not in (-1, os.getpgrp())
        self._stdin_rank = 0 if debug_rank is None and not in_background else debug_rank
        self.running: dict[int, int] = {}  # rank by pid
        self.stop_signal = 0  # the first signal that told the launcher to end the job
        self.output_error: OSError | None = None
        self._output = output
        self._has_spared = False
        self._on_exit = on_exit
        self._limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = self._limits[1] - len(os.listdir("/proc/self/fd")) - _SPARE_FDS
        if size > room:
            raise EmuError(f"{size} ranks need about {size + _SPARE_FDS} descriptors; raise ulimit -n")
        self._has_stderr_pipes = 2 * size <= room and not output.must_merge
        self._merges = output.must_merge or output.can_merge
        if not (self._has_stderr_pipes or self._merges or output.shares_stderr):
            raise EmuError(
                f"to tag or copy the stderr of {size} ranks takes about {2 * size + _SPARE_FDS} descriptors; "
                "raise ulimit -n"
            )
        self._pipes: dict[int, _Source] = {}  # by our descriptor
        self._own_fds = _Descriptors()
        self._poll = select.poll()
        self._handlers: dict[int, Any] = {}  # those that ours have replaced, by signal

    def __enter__(self) -> Children:
        self._descendants = NewDescendants()  # a shell can leave us others: emurun ... > >(tee log)
        libc.quick.prctl(_PR_SET_CHILD_SUBREAPER, c_ulong(1))  # orphans stay in our tree
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._limits[1], self._limits[1]))
        self._wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poll.register(self._wakeup, select.POLLIN)
        self._own_fds.add(self._wakeup)
        self._own_fds.add(self._wakeup_writer)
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

    def start(self, rank: int, enter: Entry, environment: Mapping[str, str], writer: int) -> int:
        """Fork a process that calls ``enter``, and whose output counts as that rank's. Returns its pid."""
        launcher = os.getpid()
        out = self._open_pipe(_Source(writer, STDOUT)).writer
        if self._has_stderr_pipes:
            err = self._open_pipe(_Source(writer, STDERR)).writer
        else:
            err = out if self._merges else os.dup(STDERR)

        def set_up() -> None:
            birth.end_with(launcher)
            if rank != self._debug_rank:
                birth.redirect_output(out, err)
            for fd in {out, err}:
                os.close(fd)
            self._restore_process()
            if self._second_parent:
                self._second_parent.pipe.close()
            if rank != self._stdin_rank:
                birth.drop_stdin()
            _signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        mask = _signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)  # until the child has its own handlers
        try:
            pid = birth.fork_rank(rank, set_up, environment, enter)
        finally:
            _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for fd in {out, err}:
                os.close(fd)
        self.running[pid] = rank
        return pid

    def describe_start(self, rank: int, recipe: object, environment: Mapping[str, str]) -> RankStart:
        """Make the pipes of a rank that the second parent is to fork."""
        paths = []
        for fd in (STDOUT, STDERR) if self._has_stderr_pipes else (STDOUT,):
            pipe = self._open_pipe(_Source(rank, fd))
            os.close(pipe.writer)
            paths.append(f"/proc/{os.getpid()}/fd/{pipe.reader}")
        err = paths[-1] if self._has_stderr_pipes or self._merges else ""
        return RankStart(rank, recipe, environment, rank == self._stdin_rank, paths[0], err)

    def _open_pipe(self, source: _Source) -> _Pipe:
        try:
            pipe = _Pipe(*os.pipe())
        except OSError as error:
            raise explain(error, f"a pipe for rank {source.rank}") from None
        self.add_pipe(source.rank, source.fd, pipe.reader)
        return pipe

    def add_pipe(self, rank: int, fd: int, reader: int) -> None:
        """Pass on what comes from ``reader``, as written to that descriptor of that rank."""
        self._pipes[reader] = _Source(rank, STDOUT if self._output.must_merge else fd)
        self._own_fds.add(reader)
        self._poll.register(reader, select.POLLIN)
        os.set_blocking(reader, False)

    def _restore_process(self) -> None:
        """Undo ``__enter__``: in a new rank, and in the launcher at the end."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)  # the enums of signal.signal would have each fork copy dozens of pages
        self._own_fds.close_all()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._debug_rank in self.running.values():
            return  # the debugged rank got the signal too, and its debugger may want it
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
        """Pass on what a pipe holds. Returns whether it may hold more."""
        try:
            data = os.read(fd, 65536)
        except BlockingIOError:
            return False
        source = self._pipes[fd]
        with self._guarding_output():
            self._output.write(source.rank, source.fd, data)
        if not data:
            self._close_pipe(fd)
        return bool(data)

    def _close_pipe(self, fd: int) -> None:
        self._poll.unregister(fd)
        del self._pipes[fd]
        self._own_fds.close(fd)

    @contextlib.contextmanager
    def _guarding_output(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.output_error = self.output_error or error

    def _reap(self) -> bool:
        """Collect the children that have ended. Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self.running:
                self._on_exit(self.running.pop(pid), status)

    def has_descendants(self) -> bool:
        return self._reap() and bool(self._descendants.find())

    def leftovers(self) -> list[str]:
        """The names of our live descendants."""
        return [f"{process.name!r} (pid {process.pid})" for process in self._descendants.find()]

    def say(self, line: str) -> None:
        """Put a line of the launcher's among the ranks' output."""
        with self._guarding_output():
            self._output.write(COMMAND, STDERR, os.fsencode(f"{line}\n"))

    def leftovers_may_bring_ranks(self, last_rank_start: tuple[int, int]) -> bool:
        """Whether a descendant is newer than every rank so far, or has been told a rank by a launcher or script."""
        found = [process for process in self._descendants.find() if process.name not in _NEVER_RANKS]
        if any(start_order(process.ident) > last_rank_start for process in found):
            return True
        ours = {(each.rank, os.environ.get(each.rank)) for each in CONVENTIONS}
        return any(process.environ.get(name) not in (None, value) for process in found for name, value in ours)

    def spare_leftovers(self) -> list[str]:
        """After success, let the processes that the ranks started run on, as a shell would. Returns their names."""
        if self._await_end(_LINGER):
            return []
        names = self.leftovers()
        for fd in list(self._pipes):
            for _ in range(_READS_TO_EMPTY_A_PIPE):  # not until it is empty, since a leftover may never stop writing
                if not self._read(fd):
                    break
        for fd, source in list(self._pipes.items()):
            with self._guarding_output():
                self._output.write(source.rank, source.fd, b"")
                _relay(fd, self._output.destination(source.fd))
            self._close_pipe(fd)
        self._has_spared = True
        return names

    def end_all(self) -> None:
        """End every descendant, first with SIGTERM and then with SIGKILL, and pass on the last output."""
        if self._has_spared:
            return
        if not self.running:
            self._await_end(_LINGER)  # what the ranks left behind may be about to finish
        if self._signal_all(signal.SIGTERM, signal.SIGCONT) and not self._await_end(_TERM_GRACE):
            while self._signal_all(signal.SIGKILL) and not self._await_end(0.05):
                pass
        for fd in list(self._pipes):
            while self._read(fd):
                pass

    def _await_end(self, seconds: float) -> bool:
        """Whether every descendant has ended within that time."""
        deadline = time.monotonic() + seconds
        while self._reap() and (self.running or self._descendants.find()):
            if time.monotonic() > deadline:
                return False
            self.pump(0.02)
        return True

    def _signal_all(self, *numbers: int) -> bool:
        """Send signals to all our descendants. Returns whether any process got them."""
        reached = False
        for process in self._descendants.find():
            reached |= process.send(numbers)
        return reached


def _relay(pipe: int, destination: int | None) -> None:
    """Have a process of its own pass on what is still written to the pipe, or the writer would get SIGPIPE."""
    import subprocess

    os.set_blocking(pipe, True)
    output = subprocess.DEVNULL if destination is None else destination
    relay = subprocess.Popen(["cat"], stdin=pipe, stdout=output, stderr=subprocess.DEVNULL, start_new_session=True)
    relay.returncode = 0  # nobody will wait for it
