"""A rank of ``speed.py``: a notify round trip between two ranks' streams, beside a bare posix_ipc semaphore's.

Both run in the same two processes, in alternating rounds. The tasks are queued ahead, behind a closed gate.
"""

import json
import statistics
import time

import posix_ipc

import emu

TRIPS, ROUNDS = 1000, 15  # two tasks a trip, within the queue's 2048


def measure() -> None:
    rank, dev = emu.rank(), emu.device()
    s, gate, mine = dev.stream(), dev.notify(), dev.notify()
    own = posix_ipc.Semaphore(None, posix_ipc.O_CREX)
    key, name = emu.exchange((mine.export(), own.name))[1 - rank]
    theirs, other = dev.open_notify(key), posix_ipc.Semaphore(name)
    emu.barrier()
    own.unlink()
    bare, notify = [], []
    for _ in range(ROUNDS):
        emu.barrier()
        started = time.perf_counter()
        first, second = (other.release, own.acquire) if rank == 0 else (own.acquire, other.release)
        for _ in range(TRIPS):
            first()
            second()
        bare.append((time.perf_counter() - started) / TRIPS)

        s.wait(gate)
        for _ in range(TRIPS):
            if rank == 0:
                s.record(theirs)
                s.wait(mine)
            else:
                s.wait(mine)
                s.record(theirs)
        emu.barrier()
        started = time.perf_counter()
        dev.default_stream.record(gate)
        s.synchronize()
        notify.append((time.perf_counter() - started) / TRIPS)
    emu.barrier()
    if rank == 0:
        print(json.dumps({"emu": statistics.median(notify), "semaphore": statistics.median(bare)}))


measure()
