"""A notify round trip between two ranks' streams, beside a bare posix_ipc semaphore round trip.

Both run in the same two processes, in alternating rounds. The tasks are queued ahead, behind a closed gate.
"""

import os
import statistics
import sys
import time

import posix_ipc
from common import emurun

import emu

TRIPS, ROUNDS = 1000, 41  # two tasks a trip, within the queue's 2048


def measure() -> None:
    rank, dev = emu.rank(), emu.device()
    s, gate, mine = dev.stream(), dev.notify(), dev.notify()
    own = posix_ipc.Semaphore(None, posix_ipc.O_CREX)
    key, name = emu.exchange((mine.export(), own.name))[1 - rank]
    theirs, other = dev.open_notify(key), posix_ipc.Semaphore(name)
    emu.barrier()
    own.unlink()
    bare, notify, enqueue = [], [], []
    for _ in range(ROUNDS):
        emu.barrier()
        started = time.perf_counter()
        first, second = (other.release, own.acquire) if rank == 0 else (own.acquire, other.release)
        for _ in range(TRIPS):
            first()
            second()
        bare.append((time.perf_counter() - started) / TRIPS)

        s.wait(gate)
        started = time.perf_counter()
        for _ in range(TRIPS):
            if rank == 0:
                s.record(theirs)
                s.wait(mine)
            else:
                s.wait(mine)
                s.record(theirs)
        enqueue.append((time.perf_counter() - started) / (2 * TRIPS))
        emu.barrier()
        started = time.perf_counter()
        dev.default_stream.record(gate)
        s.synchronize()
        notify.append((time.perf_counter() - started) / TRIPS)
    emu.barrier()
    if rank == 0:
        for label, values in (
            ("semaphore round trip", bare),
            ("notify round trip", notify),
            ("enqueue, per task", enqueue),
        ):
            low, median, high = (1e6 * value for value in statistics.quantiles(values))
            print(f"{label:24} {median:6.1f} µs   (quartiles {low:.1f} and {high:.1f})")
        print(f"ratio of medians         {statistics.median(notify) / statistics.median(bare):6.2f}")


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        measure()
    else:
        argv = [*emurun(2), __file__, "rank"]
        os.execv(argv[0], argv)
