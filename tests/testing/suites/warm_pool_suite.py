"""A user's suite with a pool whose worker is started as the module is imported."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import emu

POOL = ThreadPoolExecutor(1)
POOL.submit(int).result()


@pytest.mark.ranks(1)
def test_passed_since_the_worker_can_end_a_wait():
    device = emu.device()
    waiting, recording, notify = device.stream(), device.stream(), device.notify()

    def record_late():
        time.sleep(0.7)  # long enough for the watchdog to look at the wait
        emu.device()
        recording.record(notify)

    POOL.submit(record_late)
    waiting.wait(notify)
    waiting.synchronize()
