"""What --check costs on a job of small tasks, and how its time and memory grow with their number."""

import functools
import os
import subprocess
import time

from common import emurun, interleave

peak_mib: dict[tuple[int, tuple[str, ...]], float] = {}  # of the largest process, by tasks and options


def seconds(tasks: int, *options: str) -> float:
    started = time.perf_counter()
    job = subprocess.Popen([*emurun(2), *options, "check_rank.py", str(tasks)])
    _, status, usage = os.wait4(job.pid, 0)
    job.returncode = os.waitstatus_to_exitcode(status)
    assert job.returncode == 0
    peak_mib[tasks, options] = usage.ru_maxrss / 1024
    return time.perf_counter() - started


for tasks, rounds in ((100_000, 5), (1_000_000, 1)):
    rows = {
        f"{tasks} tasks {' '.join(options)}": functools.partial(seconds, tasks, *options)
        for options in ((), ("--check",))
    }
    plain, checked = interleave(rounds, "s", rows)
    print(f"  {checked / plain:.2f} times as long; the largest process has {peak_mib[tasks, ('--check',)]:.0f} MiB")
