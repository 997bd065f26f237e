"""The fork server: a single-threaded process that launches one job after another, and how its ranks live."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import functools
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn

from emu.errors import EmuError
from emu.ipc.files import path_for_others
from emu.launch.forked import refresh_after_fork
from emu.launch.programs import Program
from emu.launch.supervisor import JobPlan, run_job
from emu.runtime import api
from emu.testing.protocol import JobReply, JobRequest, Written

Report = Callable[[object], None]
Body = Callable[[Report], None]


class Ended(BaseException):
    """The launcher is ending the job. Raised in a rank, so that its ``finally`` blocks and fixtures can clean up."""


class Server:
    def __init__(self) -> None:
        connection, self._lifeline = map(int, os.environ.pop("EMU_SERVER_FDS").split())
        self._connection: Connection[Any, Any] = Connection(connection)
        for fd in (connection, self._lifeline):
            os.set_inheritable(fd, False)
        # The kernel sends us SIGTERM when the client's end of this pipe closes, however the client ends.
        fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._lifeline, fcntl.F_SETSIG, signal.SIGTERM)
        fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC)
        self.setup = self._connection.recv()
        self.gives_up: Callable[[], bool] = lambda: False

    def serve(self, entry_for: Callable[[JobRequest, str], Callable[[], NoReturn]]) -> NoReturn:
        """``entry_for`` gives what each rank calls, from a request and the file that takes its results."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send("ready")
            while True:
                request = self._connection.recv()
                try:
                    self._connection.send(self._run(request, entry_for))
                except EmuError as error:
                    self._connection.send(error)
        os._exit(0)

    def _run(self, request: JobRequest, entry_for: Callable[[JobRequest, str], Callable[[], NoReturn]]) -> JobReply:
        os.environ.clear()
        os.environ.update({"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **request.environ})
        os.chdir(request.cwd)
        sys.path[:] = request.path
        with tempfile.TemporaryFile() as results:
            entry = entry_for(request, path_for_others(results))
            program = Program(request.size, functools.partial(self._enter, entry))
            outcome = run_job(
                JobPlan(
                    [program], request.settings, request.title, request.timeout, "its timeout of", check=request.check
                ),
                self,
            )
            return JobReply(outcome.status, outcome.findings, outcome.remark, dict(_read_results(results)))

    def _enter(self, entry: Callable[[], NoReturn]) -> NoReturn:
        self._connection.close()
        os.close(self._lifeline)
        refresh_after_fork()
        entry()

    # The job's Output.

    def write(self, rank: int, fd: int, data: bytes) -> None:
        self._connection.send(Written(rank, fd, data))

    def idle(self) -> None:
        """The client passes on whole lines only."""


def _read_results(file: IO[bytes]) -> Iterator[tuple[int, object]]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):  # a killed rank may have left half of one
        while True:
            yield pickle.load(file)


def live_as_rank(body: Body, request: JobRequest, results: str) -> NoReturn:
    """Join the job, call ``body`` with a function through which it reports results, and exit."""

    def report(result: object) -> None:
        with open(results, "ab", buffering=0) as file:
            file.write(pickle.dumps((rank.rank_context.rank, result)))

    def on_sigterm(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not rank.rank_context.refusal:  # else it is already on its way out
            raise Ended

    faulthandler.disable()  # pytest's would write to the server's log
    rank = api.join(bystanders=api.other_threads())
    status = 1
    try:
        with _measured(request.coverage), contextlib.suppress(Ended):
            signal.signal(signal.SIGTERM, on_sigterm)
            body(report)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            status = int(bool(rank.rank_context.refusal))
            rank.leave()
    except Ended:
        pass
    os._exit(status)


@contextlib.contextmanager
def _measured(options: dict[str, Any] | None) -> Iterator[None]:
    """Write a parallel data file, which pytest-cov or ``coverage combine`` then picks up."""
    if options is None:
        yield
        return
    measurer = __import__("coverage").Coverage(data_suffix=True, **options)
    measurer.set_option("run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"])
    measurer.start()
    try:
        yield
    finally:
        measurer.stop()
        measurer.save()
