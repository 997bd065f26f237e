"""200 four-rank tests under the plugin, serially and with two xdist workers, beside one mpirun per test.

mpirun is timed on a sample of the tests, each run as pytest-mpi users do: mpirun -n 4 python -m pytest TEST.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from common import interleave, mpirun, output_of

TESTS, SAMPLE = 200, 5
OURS = f"""
import emu, pytest

@pytest.mark.ranks(4)
@pytest.mark.parametrize("value", range({TESTS}))
def test_gather(value):
    assert emu.exchange(value + emu.rank()) == list(range(value, value + 4))
"""
THEIRS = f"""
import pytest
from mpi4py import MPI

@pytest.mark.parametrize("value", range({TESTS}))
def test_gather(value):
    assert MPI.COMM_WORLD.allgather(value + MPI.COMM_WORLD.rank) == list(range(value, value + 4))
"""
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


def seconds(*commands: list[str]) -> float:
    started = time.perf_counter()
    for command in commands:
        output_of(command)
    return time.perf_counter() - started


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    Path("test_ours.py").write_text(OURS)
    Path("test_theirs.py").write_text(THEIRS)
    before = set(os.listdir("/dev/shm"))
    sample = [[*mpirun(4), *PYTEST, f"test_theirs.py::test_gather[{value}]"] for value in range(SAMPLE)]
    rows = {
        "plugin": lambda: seconds([*PYTEST, "test_ours.py"]),
        "plugin, -n 2": lambda: seconds([*PYTEST, "-n", "2", "test_ours.py"]),
        f"mpirun per test, from {SAMPLE} tests": lambda: seconds(*sample) * TESTS / SAMPLE,
    }
    serial, parallel, theirs = interleave(3, "s", rows)
    print(f"{theirs / serial:.1f} times as fast serially, and {theirs / parallel:.1f} times with -n 2")
    print(f"names left in /dev/shm: {len(set(os.listdir('/dev/shm')) - before)}")
