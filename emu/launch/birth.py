"""A new rank's first steps after the fork, whether the launcher or its second parent has forked it."""

from __future__ import annotations

import _signal
import contextlib
import fcntl
import gc
import os
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_ulong
from typing import Any, NoReturn

from emu.errors import EmuError
from emu.ipc import libc
from emu.ipc.pipe import MessagePipe
from emu.launch.output import STDERR, STDOUT
from emu.launch.parents import PARENT_VARIABLE, RankStart
from emu.sanitizer.threads import wrap_thread_methods

Entry = Callable[[], NoReturn]  # what a new process calls to become a rank's program

_PR_SET_PDEATHSIG = 1
_TIOCNOTTY = 0x5422


def fork_rank(rank: int, set_up: Callable[[], object], environment: Mapping[str, str], enter: Entry) -> int:
    """Returns the pid of a process that calls ``set_up`` and then ``enter``."""
    try:
        pid = os.fork()
    except OSError as error:
        raise EmuError(f"cannot start rank {rank}: {error.strerror}; check ulimit -u and free memory") from None
    if pid == 0:
        try:
            set_up()
            os.environ.update(environment)
            enter()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # never back into the parent's code
    return pid


def end_with(launcher: int) -> None:
    """Have this process killed when its parent ends, which must be the launcher."""
    libc.quick.prctl(_PR_SET_PDEATHSIG, c_ulong(signal.SIGKILL))
    if os.getppid() != launcher:
        os._exit(1)


def redirect_output(out: int, err: int) -> None:
    _leave_terminal()
    os.dup2(out, STDOUT)
    os.dup2(err, STDERR)


def drop_stdin() -> None:
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)


def _leave_terminal() -> None:
    """Give up the controlling terminal, so that this rank gets no Ctrl-C but may still read from the terminal.

    A new session would do that too. But Linux schedules each session as a group, which slows every switch between
    ranks, and makes ``nice`` do nothing.
    """
    os.setpgid(0, 0)
    if (terminal := libc.quick.open(b"/dev/tty", os.O_RDONLY | os.O_NONBLOCK)) >= 0:
        fcntl.ioctl(terminal, _TIOCNOTTY)
        os.close(terminal)


class Parent:
    """The main loop of the process that ``SecondParent`` starts.

    A go-between forks each job's ranks and then ends. That makes them children of the launcher, which adopts orphans.
    """

    def __init__(self) -> None:
        fd, self._launcher = map(int, os.environ.pop(PARENT_VARIABLE).split())
        end_with(self._launcher)
        os.set_inheritable(fd, False)
        self._pipe = MessagePipe(fd)
        self.setup = self._pipe.receive()

    def serve(self, entry_for: Callable[[Any], Entry]) -> NoReturn:
        """``entry_for`` takes a program's recipe."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._pipe.send("ready")
            while True:
                starts, check = self._pipe.receive()
                if check:
                    wrap_thread_methods()
                self._pipe.send(self._through_go_between(starts, entry_for))
        os._exit(0)

    def _through_go_between(self, starts: Sequence[RankStart], entry_for: Callable[[Any], Entry]) -> object:
        reader, writer = os.pipe()

        def fork_all() -> NoReturn:
            self._pipe.close()
            os.close(reader)
            MessagePipe(writer).send(self._fork_all(starts, entries, writer))
            os._exit(0)

        with contextlib.closing(MessagePipe(reader)) as answers:
            try:
                recipes = {id(start.recipe): start.recipe for start in starts}
                entries = {key: entry_for(recipe) for key, recipe in recipes.items()}
                gc.freeze()  # a child's collector then leaves the shared pages alone
                go_between = fork_rank(starts[0].rank, lambda: None, {}, fork_all)
            except EmuError as error:
                return [], error
            finally:
                os.close(writer)
            answer = answers.receive()
        with contextlib.suppress(ChildProcessError):  # an import has had SIGCHLD ignored
            os.waitpid(go_between, 0)
        return answer

    def _fork_all(
        self, starts: Sequence[RankStart], entries: Mapping[int, Entry], own_fd: int
    ) -> tuple[list[int], EmuError | None]:
        """In the go-between."""
        go_between = os.getpid()
        pids: list[int] = []

        def set_up() -> None:
            os.close(own_fd)
            redirect_output(out, err)
            os.close(out)
            os.close(err)
            if not start.has_stdin:
                drop_stdin()
            _outlive(go_between)
            end_with(self._launcher)

        for start in starts:
            out = os.open(start.out, os.O_WRONLY)
            err = os.open(start.err, os.O_WRONLY) if start.err else os.dup(STDERR)
            try:
                pids.append(fork_rank(start.rank, set_up, start.environment, entries[id(start.recipe)]))
            except EmuError as error:
                return pids, error
            os.close(out)
            os.close(err)
        return pids, None


def _outlive(parent: int) -> None:
    """Block until that parent has ended."""
    wanted = [signal.SIGUSR1]
    mask = _signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    libc.quick.prctl(_PR_SET_PDEATHSIG, c_ulong(signal.SIGUSR1))
    while os.getppid() == parent:
        _signal.sigtimedwait(wanted, 1)
    libc.quick.prctl(_PR_SET_PDEATHSIG, c_ulong(0))
    _signal.sigtimedwait(wanted, 0)
    _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
