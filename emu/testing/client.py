"""Starting a fork server, and having it run jobs. The client may have threads; the server never does."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable

from emu.errors import AclCode, EmuError
from emu.ipc.names import explain
from emu.ipc.pipe import MessagePipe, OwnedDescriptor
from emu.launch.parents import python_command
from emu.testing.protocol import SERVER_FDS_VARIABLE, JobReply, JobRequest, Written

OnLines = Callable[[int, int, str], None]  # takes a rank, STDOUT or STDERR, and whole lines

_LOG_BYTES_SHOWN = 4000
_START_WITHIN = 600  # seconds, which includes collecting all tests


class ForkServer:
    """The client's handle on a server process, which it owns. One thread uses it at a time."""

    def __init__(self, module: str, setup: object = None, cwd: str | None = None) -> None:
        """``module`` has the server's ``main``, whose first message is ``setup``."""
        self._owner_pid = os.getpid()
        self._is_ready = False
        self._descriptors: list[OwnedDescriptor] = []
        try:
            self._start(module, cwd)
        except OSError as error:
            self._close_descriptors()
            raise explain(error, "the fork server", verb="start") from None
        self._pipe.send(setup)

    def _start(self, module: str, cwd: str | None) -> None:
        with contextlib.ExitStack() as servers_ends:
            our_socket, servers_socket = socket.socketpair()
            servers_ends.enter_context(servers_socket)
            for end in (our_socket, servers_socket):
                end.setblocking(True)  # whatever default timeout the program has set
            self._pipe = MessagePipe(our_socket.detach())
            self._descriptors.append(self._pipe)
            lifeline, lifeline_writer = os.pipe()  # the server ends when the writer is closed
            servers_ends.callback(os.close, lifeline)
            self._descriptors.append(OwnedDescriptor(lifeline_writer))
            log = servers_ends.enter_context(tempfile.TemporaryFile())
            self._log = OwnedDescriptor(os.dup(log.fileno()))
            self._descriptors.append(self._log)
            inherited = (servers_socket.fileno(), lifeline)
            self._process = subprocess.Popen(
                python_command(module),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=cwd,
                env={"OMP_NUM_THREADS": "1", **os.environ, SERVER_FDS_VARIABLE: " ".join(map(str, inherited))},
                pass_fds=inherited,
                start_new_session=True,  # Ctrl-C is for the client, which then ends the server
            )

    @property
    def is_usable(self) -> bool:
        if self._owner_pid != os.getpid():
            return False
        return all(each.is_open for each in self._descriptors) and self._process.poll() is None

    def run(self, request: JobRequest, on_lines: OnLines) -> JobReply:
        """Have the server run a job, and block until the job has ended."""
        try:
            self._wait_until_ready()
            self._pipe.send(request)
            answer = self._pass_output_on(on_lines)
        except (EOFError, ConnectionError):
            log = self._end_of_log()
            self.close()
            raise EmuError(f"the fork server ended unexpectedly:\n{log}", AclCode.RT_INTERNAL_ERROR) from None
        except BaseException:
            self.close()
            raise
        if isinstance(answer, EmuError):
            raise answer
        return answer

    def _wait_until_ready(self) -> None:
        if not self._is_ready:
            # Second by second, so that a long stop of the process counts as one.
            if not any(self._pipe.wait_for_message(1) for _ in range(_START_WITHIN)):
                raise EmuError(f"the fork server did not start within {_START_WITHIN} s; does an import block?")
            self._pipe.receive()
            self._is_ready = True

    def _pass_output_on(self, on_lines: OnLines) -> JobReply | EmuError:
        """Returns the first message that is not output."""
        unfinished: dict[tuple[int, int], bytes] = {}  # the last, partial line, by rank and descriptor
        while True:
            message: Written | JobReply | EmuError = self._pipe.receive()
            if not isinstance(message, Written):
                return message
            data = unfinished.pop((message.rank, message.fd), b"") + message.data
            end = data.rfind(b"\n") + 1 if message.data else len(data)
            unfinished[message.rank, message.fd] = data[end:]
            if end:
                on_lines(message.rank, message.fd, data[:end].removesuffix(b"\n").decode(errors="replace") + "\n")

    def _end_of_log(self) -> str:
        if not self._log.is_open:
            return ""
        start = max(0, os.fstat(self._log.fd).st_size - _LOG_BYTES_SHOWN)
        return os.pread(self._log.fd, _LOG_BYTES_SHOWN, start).decode(errors="replace")

    def close(self) -> None:
        """End the server, and any job that it is running."""
        if self._owner_pid == os.getpid():
            self._close_descriptors()
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            self._process.kill()
            self._process.wait()

    def _close_descriptors(self) -> None:
        for descriptor in self._descriptors:
            descriptor.close()
