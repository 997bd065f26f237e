"""Running one job from start to end."""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from emu.ipc import namespace
from emu.job.identity import rank_environment
from emu.job.job import Job, Row
from emu.job.settings import Settings
from emu.launch.children import Children
from emu.launch.output import Output
from emu.launch.programs import Program

_POLL = 0.1


@dataclass(frozen=True)
class Outcome:
    status: int
    reason: str = ""


def run_job(
    programs: Sequence[Program], settings: Settings, output: Output, *, command: str, timeout: float = math.inf
) -> Outcome:
    """The calling process must have one thread. It forks the ranks, and adopts their orphans."""
    namespace.sweep()
    ranks = [program for program in programs for _ in range(program.count)]
    deadline = time.monotonic() + timeout
    failures: list[Outcome] = []

    def on_exit(rank: int, wait_status: int) -> None:
        job.row(rank)[Row.WAIT_STATUS] = wait_status
        job.row(rank)[Row.ENDED_AT] = time.monotonic_ns()
        if (status := os.waitstatus_to_exitcode(wait_status)) > 0:
            failures.append(Outcome(status, f"rank {rank} exited with status {status}"))
        elif status:
            failures.append(Outcome(128 - status, f"rank {rank} was killed: {signal.strsignal(-status)}"))

    children = Children(len(ranks), output, on_exit)
    job = Job.start(len(ranks), settings, command=command, launcher=True)
    try:
        with children:
            for rank, program in enumerate(ranks):
                environment = {**program.environment, **rank_environment(job.id, rank, job.size)}
                job.row(rank)[Row.CHILD_PID] = children.start(rank, program.enter, environment)
            while children.running and not failures:
                if children.stop_signal:
                    return Outcome(128 + children.stop_signal, f"ended by {signal.Signals(children.stop_signal).name}")
                if children.output_error:
                    return Outcome(128 + signal.SIGPIPE)
                if time.monotonic() > deadline:
                    return Outcome(124, f"the job did not end within --timeout {timeout:g} s")
                children.pump(_POLL)
            return failures[0] if failures else Outcome(0)
    finally:
        job.space.leave()
