"""Each rank closes every descriptor above 2, gives the numbers to a file of its own, and goes on using the emulator.

Usage: closes_descriptors.py FOLDER [killed]. With ``killed``, rank 1 forks a child and is killed instead of recording.
"""

import os
import signal
import sys
import time
from pathlib import Path

import emu


def take_over_descriptors(path):
    os.closerange(3, 4096)
    return [os.open(path, os.O_RDWR | os.O_CREAT) for _ in range(32)]


def assert_untouched(path, descriptors):
    status = os.stat(path)
    assert status.st_size == 0
    for fd in descriptors:
        assert os.path.samestat(os.fstat(fd), status)
        assert "lock:" not in Path(f"/proc/self/fdinfo/{fd}").read_text()


def main(folder, *, killed=False):
    device = emu.device()
    stream = device.stream()
    notify = device.notify()
    path = Path(folder, f"own-{emu.rank()}")
    descriptors = take_over_descriptors(path)
    keys = emu.exchange(notify.export())
    if emu.rank() == 0:
        stream.wait(notify)
    else:
        peers_notify = device.open_notify(keys[0])  # which is refused if rank 0 looks dead
        if killed:
            if os.fork() == 0:
                sys.stdin.read()  # lives until the test ends
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)  # long enough for the watchdog to look at rank 0's wait
        stream.record(peers_notify)
    stream.synchronize()
    emu.barrier()
    assert_untouched(path, descriptors)
    print("done")


if __name__ == "__main__":
    main(sys.argv[1], killed="killed" in sys.argv[2:])
