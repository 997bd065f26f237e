"""Starting a fork server, and having it run jobs. The client may have threads; the server never does."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe

from emu.errors import AclCode, EmuError
from emu.testing.protocol import JobReply, JobRequest, Written

OnLine = Callable[[int, int, str], None]  # a rank, 1 or 2, and whole lines

_START_WITHIN = 600  # seconds, which includes collecting all tests

# With the client's path, so that the server runs the same emu, wherever that came from.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from importlib import import_module; import_module(sys.argv[1]).main()"


def python_command(module: str) -> list[str]:
    return [sys.executable, "-c", _BOOT, module, *sys.path]


class ForkServer:
    def __init__(self, module: str, setup: object = None, cwd: str | None = None) -> None:
        """``module`` has the server's ``main``, whose first message is ``setup``."""
        self._owner = os.getpid()
        self._is_ready = False
        self._connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        inherited: Sequence[int] = (theirs.fileno(), lifeline)
        self._process = subprocess.Popen(
            python_command(module),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            cwd=cwd,
            env={"OMP_NUM_THREADS": "1", **os.environ, "EMU_SERVER_FDS": " ".join(map(str, inherited))},
            pass_fds=inherited,
            start_new_session=True,  # Ctrl-C is for the client, which then ends the server
        )
        theirs.close()
        os.close(lifeline)
        self._connection.send(setup)

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def run(self, request: JobRequest, on_line: OnLine) -> JobReply:
        unfinished: dict[tuple[int, int], bytes] = {}
        try:
            if not self._is_ready:
                if not self._connection.poll(_START_WITHIN):
                    raise EmuError(f"the fork server did not start within {_START_WITHIN} s; does an import block?")
                self._is_ready = bool(self._connection.recv())
            self._connection.send(request)
            while isinstance(message := self._connection.recv(), Written):
                data = unfinished.pop((message.rank, message.fd), b"") + message.data
                end = data.rfind(b"\n") + 1 if message.data else len(data)
                unfinished[message.rank, message.fd] = data[end:]
                if end:
                    on_line(message.rank, message.fd, data[:end].removesuffix(b"\n").decode(errors="replace") + "\n")
        except (EOFError, ConnectionError):
            self._log.seek(0)
            said = self._log.read()[-4000:].decode(errors="replace")
            self.close()
            raise EmuError(f"the fork server ended unexpectedly:\n{said}", AclCode.INTERNAL_ERROR) from None
        except BaseException:
            self.close()
            raise
        if isinstance(message, EmuError):
            raise message
        assert isinstance(message, JobReply)
        return message

    def close(self) -> None:
        """End the server, and any job that it is running."""
        if self._owner == os.getpid() and not self._connection.closed:
            self._connection.close()
            os.close(self._lifeline)
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            self._process.kill()
            self._process.wait()
            self._log.close()
