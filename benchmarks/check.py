"""What --check costs on a job of small tasks, and how its time and memory grow with their number."""

import functools
import os
import subprocess
import sys
import time

from common import emurun, interleave

PROGRAM = """
import emu, sys
dev = emu.device()
s, x, y, full, empty = dev.stream(), dev.zeros(16), dev.zeros(16), dev.notify(), dev.notify()
keys = emu.exchange((x.export(), full.export(), empty.export()))[1 - emu.rank()]
peer_x, peer_full, peer_empty = dev.open_memory(keys[0]), *map(dev.open_notify, keys[1:])
for _ in range(int(sys.argv[1]) // 12):
    s.copy(peer_x, y)
    s.record(peer_full)
    s.wait(full)
    s.reduce(y, x, "max")
    s.record(peer_empty)
    s.wait(empty)
s.synchronize()
emu.barrier()
"""
peaks: dict[tuple[object, ...], float] = {}


def seconds(tasks: int, *options: str) -> float:
    started = time.perf_counter()
    job = subprocess.Popen([*emurun(2), *options, sys.executable, "-c", PROGRAM, str(tasks)])
    _, status, usage = os.wait4(job.pid, 0)
    job.returncode = os.waitstatus_to_exitcode(status)
    assert job.returncode == 0
    peaks[tasks, options] = usage.ru_maxrss / 1024
    return time.perf_counter() - started


for tasks, rounds in ((100_000, 5), (1_000_000, 1)):
    rows = {
        f"{tasks} tasks {' '.join(options)}": functools.partial(seconds, tasks, *options)
        for options in ((), ("--check",))
    }
    plain, checked = interleave(rounds, "s", rows)
    print(f"  {checked / plain:.2f} times as long; the largest process has {peaks[tasks, ('--check',)]:.0f} MiB")
