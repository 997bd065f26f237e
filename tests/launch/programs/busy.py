"""A job that holds one of everything. Rank 0 prints the job's id and its pids, then runs a line from stdin.

With ``helper``, each rank starts a process in a session of its own. With ``stubborn``, the ranks ignore SIGTERM.
"""

import os
import signal
import subprocess
import sys

import emu

device = emu.device()
stream = device.stream()
shared = [device.zeros(9999), device.notify(), device.event()]
keys = [each.export() for each in shared]
pids = [os.getpid()]
if "helper" in sys.argv:
    pids.append(subprocess.Popen(["sleep", "1000"], start_new_session=True).pid)
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
all_pids = emu.exchange(pids)
if emu.rank() == 0:
    ranks = [each[0] for each in all_pids]
    helpers = [pid for each in all_pids for pid in each[1:]]
    print(os.environ["EMU_JOB"], *ranks, *helpers)
    exec(input())
emu.barrier()
