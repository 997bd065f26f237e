"""A second parent for the odd ranks. Forks of one process would all have its string hash seed.

A program whose ranks go through a set of strings would then pass here, and hang on hardware.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from emu.errors import AclCode, EmuError
from emu.ipc.names import explain
from emu.ipc.pipe import MessagePipe

PARENT_VARIABLE = "EMU_SECOND_PARENT"  # the descriptor of its pipe, and the launcher's pid

# With our path, so that it runs the same emu, wherever that came from.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from importlib import import_module; import_module(sys.argv[1]).main()"


class RankStart(NamedTuple):
    """What a second parent must know to fork one rank."""

    rank: int
    recipe: object  # see ``Program``
    environment: Mapping[str, str]
    has_stdin: bool
    out: str  # the paths of the launcher's pipes
    err: str  # empty for the launcher's own stderr


def python_command(module: str) -> list[str]:
    """That of a new interpreter with our flags, which calls the module's ``main``."""
    flags = []
    if any(word.startswith("-") for word in sys.orig_argv[1:2]):  # else there are none; subprocess is slow to import
        import subprocess

        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # as multiprocessing passes on
    return [sys.executable, *(flag for flag in flags if flag != "-i"), "-c", _BOOT, module, *sys.path]


def wants_two_seeds(environ: Mapping[str, str]) -> bool:
    return environ.get("PYTHONHASHSEED", "") in ("", "random")


class SecondParent:
    """The launcher's handle on that process, which it owns. For the launcher's only thread."""

    def __init__(self, module: str, setup: object = None) -> None:
        """``module`` loads what the launcher loads, at the same time, and then uses ``birth.Parent``."""
        try:
            ours, theirs = _socket.socketpair()
            self.pipe = MessagePipe(ours.detach())
            with contextlib.closing(theirs):
                os.set_inheritable(theirs.fileno(), True)
                environ = {**os.environ, PARENT_VARIABLE: f"{theirs.fileno()} {os.getpid()}"}
                # In a process group of its own, so that Ctrl-C is for the launcher alone.
                self._pid = os.posix_spawn(sys.executable, python_command(module), environ, setpgroup=0)
        except OSError as error:
            raise explain(error, "the odd ranks' parent", verb="start") from None
        self._is_ready = False
        self._send(setup)

    def wait_until_ready(self) -> None:
        if not self._is_ready:
            self._receive()
            self._is_ready = True

    def ask(self, starts: Sequence[RankStart], *, check: bool) -> None:
        """Have it fork these ranks. The pipes must stay open, and unread, until ``started`` has returned."""
        self._send((starts, check))

    def started(self) -> tuple[list[int], EmuError | None]:
        """Block until those ranks are our children. Returns their pids, and why there are not more."""
        self.wait_until_ready()
        answer: tuple[list[int], EmuError | None] = self._receive()
        return answer

    def close(self) -> None:
        self.pipe.close()
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(self._pid, os.WNOHANG)[0] == 0:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # the next receive says so
            self.pipe.send(message)

    def _receive(self) -> Any:
        try:
            return self.pipe.receive()
        except (EOFError, ConnectionError):
            self.close()
            message = f"the process that forks the odd ranks, pid {self._pid}, has ended unexpectedly"
            raise EmuError(message, AclCode.RT_INTERNAL_ERROR) from None
