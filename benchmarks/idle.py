"""The CPU that a blocked job uses: 63 ranks wait, on a stream and on the host, while rank 0 sleeps."""

import subprocess
import sys
import time

import psutil
from common import emurun

PROGRAM = """
import emu, sys
dev = emu.device()
s, go = dev.stream(), dev.notify()
keys = emu.exchange(go.export())
if emu.rank() == 0:
    print("blocked")
    sys.stdin.read()
    for key in keys:
        s.record(dev.open_notify(key))
s.wait(go, timeout=60)
s.synchronize()
emu.barrier()
"""
SECONDS = 10


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """From the scheduler's nanosecond counts, since times in clock ticks miss short wake-ups."""
    total = 0
    for process in processes:
        for thread in process.threads():
            with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as counts:
                total += int(counts.read().split()[0])
    return total / 1e9


with subprocess.Popen(
    [*emurun(64), sys.executable, "-c", PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE
) as job:
    job.stdout.readline()
    time.sleep(1)
    launcher = psutil.Process(job.pid)
    tree = [launcher, *launcher.children()]
    before = cpu_seconds(tree)
    time.sleep(SECONDS)
    print(f"64 blocked ranks and their launcher use {100 * (cpu_seconds(tree) - before) / SECONDS:.2f}% of one core")
