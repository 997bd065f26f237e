"""Time and memory of a job at 8, 64 and 768 ranks, and how soon a deadlock among them is reported.

Each job has 16 ranks a server and ``ulimit -n 1024``. It launches, does one AllReduce of 64 KiB, and exits. Memory is
the most by which the machine's available memory fell, so it has the kernel's share and ``/dev/shm``.
"""

import resource
import subprocess
import sys
import time

import psutil
from common import emurun

ALL_REDUCE = """
import emu, numpy as np
dev, size = emu.device(), emu.world_size()
x = dev.array(np.full(16384, emu.rank(), "f4"))
emu.world().all_reduce(x, x)
dev.synchronize()
assert (x.numpy() == size * (size - 1) // 2).all()
"""
# Each prints the time just before it blocks.
RING_DEADLOCK = """
import emu, time
dev = emu.device()
mine, s = dev.notify(), dev.stream()
theirs = dev.open_notify(emu.exchange(mine.export())[emu.rank() - 1])
s.wait(mine, timeout=600)
s.record(theirs)
print(time.monotonic())
s.synchronize()
"""
MISSING_RANK = """
import emu, time
dev, comm = emu.device(), emu.world()
x = dev.zeros(16384)
if comm.rank != 5:
    comm.all_reduce(x, x)
print(time.monotonic())
dev.synchronize()
emu.barrier()
"""


def start(ranks: int, program: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [
            *emurun(ranks),
            "--soc",
            "A3",
            "--servers",
            str(-(-ranks // 16)),
            "--timeout",
            "300",
            sys.executable,
            "-c",
            program,
        ],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)),
    )


def cost(ranks: int) -> str:
    least = before = psutil.virtual_memory().available
    started = time.perf_counter()
    with start(ranks, ALL_REDUCE) as job:
        while job.poll() is None:
            least = min(least, psutil.virtual_memory().available)
            time.sleep(0.02)
        seconds, said = time.perf_counter() - started, job.communicate()[0]
    assert job.returncode == 0, said
    return f"{seconds:6.2f} s  {(before - least) / 2**20:6.0f} MiB"


def diagnosis(ranks: int, program: str) -> str:
    """From when the last rank blocked to the report's first line."""
    with start(ranks, program) as job:
        assert job.stdout
        lines = [(time.monotonic(), line) for line in job.stdout]
    report = lines[next(at for at, (_, line) in enumerate(lines) if line.startswith("emurun: deadlock")) :]
    return f"{report[0][0] - max(float(line) for _, line in lines[:ranks]):5.2f} s, {len(report):2} lines"


print("ranks     launch to exit       deadlock in a ring   in a collective")
for size in map(int, sys.argv[1:] or (8, 64, 768)):
    print(f"{size:5}  {cost(size)}   {diagnosis(size, RING_DEADLOCK)}    {diagnosis(size, MISSING_RANK)}", flush=True)
