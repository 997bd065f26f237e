import threading

import pytest

from emu import EmuError
from emu.stream.worker import ThreadState, Worker


class Recording(Worker):
    def __init__(self):
        super().__init__()
        self.calls = []

    def pre_start(self):
        self.calls.append(("pre_start", self.state))
        super().pre_start()

    def pre_stop(self):
        self.calls.append(("pre_stop", self.state))
        super().pre_stop()


def test_states_and_hooks_over_a_restart():
    worker = Recording()
    assert (worker.state, worker.interval) == (ThreadState.STOPPED, 0.1)
    worker.stop()
    worker.start()
    worker.start("again")
    assert (worker.state, worker.interval) == (ThreadState.WORKING, 0.1)
    assert "again" in [thread.name for thread in threading.enumerate()]
    worker.stop(counter=1000)
    assert (worker.state, worker.interval) == (ThreadState.STOPPED, 0)
    assert worker.calls == [("pre_start", ThreadState.INITIALIZING), ("pre_stop", ThreadState.WORKING)] * 2


def test_a_failed_pre_start_leaves_it_initializing():
    worker = Worker()
    worker.pre_start = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        worker.start()
    assert worker.state == ThreadState.INITIALIZING


def test_a_stop_that_fails_says_so_and_can_be_repeated():
    worker, gate = Worker(), threading.Event()
    worker.handler = gate.wait
    worker.start("stubborn")
    with pytest.raises(EmuError, match=r"stubborn did not stop within 0\.4 s"):
        worker.stop()
    assert worker.state == ThreadState.WORKING
    gate.set()
    worker.stop(counter=1000)
    assert worker.state == ThreadState.STOPPED
