"""How long a provable hang takes to be reported, from the last rank's call of synchronize to the report's first line.

Each rank also has an idle pool and a listener. The peer is the same hang left to the stub's 20 s timeout.
"""

import functools
import subprocess
import sys
import time

from common import emurun, interleave

PROGRAM = """
import concurrent.futures, emu, queue, random, sys, threading, time
pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(int)
threading.Thread(target=queue.Queue().get, daemon=True).start()
rank, dev = emu.rank(), emu.device()
s, mine = dev.stream(), dev.notify()
right = dev.open_notify(emu.exchange(mine.export())[(rank + 1) % emu.world_size()])
emu.barrier()
if rank == 1:
    time.sleep(0.5 + random.random() / 2)  # so that the launcher's polling is at any phase
    print(time.monotonic())
    if sys.argv[1] == "exited":
        sys.exit()
s.wait(mine)
s.record(right)
s.synchronize()
"""


def seconds(ranks: int, kind: str) -> float:
    argv = [*emurun(ranks), sys.executable, "-c", PROGRAM, kind]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        headline = job.stderr.readline()
        reported = time.monotonic()
        blocked = float(job.communicate()[0])
    assert kind in headline and job.returncode == 3, headline
    return reported - blocked


rows = {
    f"{kind}, {ranks} ranks": functools.partial(seconds, ranks, kind)
    for kind in ("deadlock", "exited")
    for ranks in (8, 64)
}
print(f"at least {20 / max(interleave(9, 's', rows)):.0f} times sooner than the timeout")
