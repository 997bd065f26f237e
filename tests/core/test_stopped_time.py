"""Time for which a rank is stopped does not count against its timeouts."""

import signal
import sys
import time
from pathlib import Path

from support import run, started

PROGRAM = Path(__file__).parent / "programs/waits_while_stopped.py"


def test_timeouts_of_streams_hosts_and_kernels_wait_out_a_stop():
    with started(sys.executable, PROGRAM) as rank:
        assert rank.stdout.readline() == "started\n"
        rank.send_signal(signal.SIGSTOP)
        time.sleep(2.5)  # the stop itself, which must outlast the timeouts
        rank.send_signal(signal.SIGCONT)
        assert rank.communicate("\n")[0] == "0 0 0\n"


def test_the_same_timeouts_expire_in_a_rank_that_runs():
    assert run(sys.executable, PROGRAM, "late", input="\n").stdout == "started\n507046 107020 507014\n"
