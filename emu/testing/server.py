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
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn

from emu.errors import EmuError
from emu.ipc.files import path_for_others
from emu.ipc.pipe import MessagePipe
from emu.job.job import Membership, RankWord
from emu.launch.birth import Entry, Parent
from emu.launch.forked import refresh_after_fork
from emu.launch.outcome import Outcome
from emu.launch.parents import PARENT_VARIABLE, SecondParent, wants_two_seeds
from emu.launch.programs import Program
from emu.launch.reports import write_report, write_trace
from emu.launch.supervisor import JobPlan, run_job
from emu.runtime import api
from emu.testing.ending import (
    clean_up,
    end_children,
    flush_inherited_files,
    forget_inherited_cleanups,
    keep_handler_from_children,
    shut_pools_down,
)
from emu.testing.protocol import (
    REPORT_SUFFIX,
    SERVER_FDS_VARIABLE,
    TRACE_SUFFIX,
    Command,
    JobReply,
    JobRequest,
    Written,
)
from emu.testing.threads import is_pool_worker

Report = Callable[[object], None]  # sends a rank's result to the server
Body = Callable[[Report], None]
EntryFor = Callable[[JobRequest, str], Entry]  # takes a request, and the path of the file for its results


class JobEnded(BaseException):
    """The launcher is ending the job. Raised in a rank, so that its ``finally`` blocks and fixtures can clean up."""


def start_server(module: str) -> Server | OddRanksServer:
    """For the ``main`` of ``module``, which runs in the server and again in the server's second parent."""
    return OddRanksServer() if PARENT_VARIABLE in os.environ else Server(module)


class OddRanksServer:
    """The same server once more, with another string hash seed. It only forks the odd ranks."""

    def __init__(self) -> None:
        self._parent = Parent()
        self.setup = self._parent.setup

    def serve(self, entry_for: EntryFor) -> NoReturn:
        def prepare(recipe: tuple[JobRequest, str]) -> Entry:
            _adopt_surroundings(recipe[0])
            return functools.partial(_enter_afresh, entry_for(*recipe))

        flush_inherited_files()
        self._parent.serve(prepare)


class Server:
    """The server process's main loop. It owns the pipe to the client, and is the ``Output`` of each job."""

    shares_stderr = False
    can_merge = True
    must_merge = False

    def __init__(self, module: str) -> None:
        channel_fd, self._lifeline = map(int, os.environ.pop(SERVER_FDS_VARIABLE).split())
        self._pipe = MessagePipe(channel_fd)
        for fd in (channel_fd, self._lifeline):
            os.set_inheritable(fd, False)
        # The kernel sends us SIGTERM when the client's end of this pipe closes, however the client ends.
        fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._lifeline, fcntl.F_SETSIG, signal.SIGTERM)
        fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC)
        self.setup = self._pipe.receive()
        self.is_in_a_hurry: Callable[[], bool] = lambda: False
        self._second_parent = SecondParent(module, self.setup) if wants_two_seeds(os.environ) else None

    def serve(self, entry_for: EntryFor) -> NoReturn:
        """Run the client's jobs until the client goes."""
        with contextlib.suppress(EOFError, ConnectionError):
            flush_inherited_files()
            if self._second_parent:
                self._second_parent.wait_until_ready()
            self._pipe.send("ready")
            while self._second_parent is None or self._second_parent.pipe.is_open:
                request = self._pipe.receive()
                try:
                    self._pipe.send(self._run(request, entry_for))
                except EmuError as error:
                    self._pipe.send(error)
        os._exit(0)

    def _run(self, request: JobRequest, entry_for: EntryFor) -> JobReply:
        _adopt_surroundings(request)
        with tempfile.TemporaryFile() as results:
            results_path = path_for_others(results)
            entry = entry_for(request, results_path)
            recipe = None if isinstance(request.work, Command) else (request, results_path)
            plan = JobPlan(
                programs=[Program(request.size, functools.partial(self._enter, entry), recipe=recipe)],
                settings=request.settings,
                command=request.title,
                timeout=request.timeout,
                timeout_name="its timeout of",
                check=request.check,
                is_launch_line=request.is_launch_line,
                trace=bool(request.results_stem),
                second_parent=self._second_parent if wants_two_seeds(request.environ) else None,
            )
            outcome = run_job(plan, self)
            if request.results_stem:
                _write_results(request, outcome)
            return JobReply(outcome.status, outcome.findings, outcome.remark, dict(_read_results(results)))

    def _enter(self, entry: Entry) -> NoReturn:
        """Runs in the forked rank."""
        self._pipe.close()
        os.close(self._lifeline)
        _enter_afresh(entry)

    def write(self, rank: int, fd: int, data: bytes) -> None:
        self._pipe.send(Written(rank, fd, data))

    def idle(self) -> None:
        """Nothing to do, because the client passes on whole lines only."""

    def destination(self, fd: int) -> None:
        """The client listens only while its job runs."""


def _adopt_surroundings(request: JobRequest) -> None:
    os.environ.clear()
    os.environ.update({"OMP_NUM_THREADS": "1", **request.environ})
    os.chdir(request.cwd)
    sys.path[:] = request.path


def _enter_afresh(entry: Entry) -> NoReturn:
    refresh_after_fork()
    entry()


def _write_results(request: JobRequest, outcome: Outcome) -> None:
    try:
        os.makedirs(os.path.dirname(request.results_stem), exist_ok=True)
        write_report(request.results_stem + REPORT_SUFFIX, outcome.findings, outcome.snapshot, request.title)
        write_trace(request.results_stem + TRACE_SUFFIX, outcome)
    except OSError as error:
        raise EmuError(f"--emu-reports: cannot write {error.filename}: {error.strerror}") from None


def _read_results(file: IO[bytes]) -> Iterator[tuple[int, object]]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):  # a killed rank may have left half a result
        while True:
            yield pickle.load(file)


def live_as_rank(body: Body, request: JobRequest, results: str) -> NoReturn:
    """Join the job, call ``body`` with a function through which it reports results, and exit."""

    def report(result: object) -> None:
        with open(results, "ab", buffering=0) as file:
            file.write(pickle.dumps((rank.rank_context.rank, result)))

    def on_sigterm(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not rank.rank_context.refusal:  # otherwise the rank is already on its way out
            raise JobEnded

    keep_handler_from_children(signal.SIGTERM, on_sigterm)
    faulthandler.disable()  # pytest's handler would write to the server's log
    # The threads that importing the tests has started never use the emulator, except that a pool runs what it is given.
    pool_workers = {thread.ident for thread in threading.enumerate() if is_pool_worker(thread)}
    rank = api.join(bystanders=api.other_threads() - pool_workers, refuses_mpi=False)
    forget_inherited_cleanups()
    status = 1
    with contextlib.suppress(JobEnded), _measured(request.coverage):
        try:
            signal.signal(signal.SIGTERM, on_sigterm)
            body(report)
            if not rank.rank_context.refusal:
                shut_pools_down()
            status = 0
        except JobEnded as ended:
            api.fail(ended)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if rank.rank_context.refusal:
            end_children()
        clean_up()
    os._exit(1 if rank.rank_context.row[RankWord.STATE] == Membership.FAILED else status)


@contextlib.contextmanager
def _measured(options: dict[str, Any] | None) -> Iterator[None]:
    """Write a parallel data file, which pytest-cov or ``coverage combine`` then picks up."""
    if options is None:
        yield
        return
    import coverage  # the client has it, since the client is being measured

    measurer = coverage.Coverage(data_suffix=True, **options)
    measurer.set_option("run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"])
    measurer.start()
    try:
        yield
    finally:
        measurer.stop()
        measurer.save()
