"""A multi-rank test waits for its own threads, and not for those of its fixtures."""

import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import emu

SUITES = Path(__file__).parent / "suites"


@pytest.mark.parametrize("name", ["threads_suite.py", "warm_pool_suite.py"])
def test_each_test_ends_as_its_name_says(pytester, name):
    shutil.copy(SUITES / name, pytester.path / "test_it.py")
    output = pytester.runpytest_subprocess("-v", timeout=200).stdout.str()
    outcomes = re.findall(r"^test_it.py::test_([a-z]+)_\w+ ([A-Z]+) ", output, re.MULTILINE)
    assert len(outcomes) == (SUITES / name).read_text().count("def test_")
    assert all(wanted.upper() == got for wanted, got in outcomes), output
    assert "its timeout" not in output


def leave_work_in_a_pool(folder):
    def write_late(rank):
        time.sleep(0.1)
        (folder / str(rank)).touch()

    sys.kept_pool = ThreadPoolExecutor(1)  # like one at module level, it is never shut down or dropped
    sys.kept_pool.submit(write_late, emu.rank())


def test_emu_run_finishes_the_work_of_a_pool_and_not_its_idle_worker(tmp_path):
    emu.run(leave_work_in_a_pool, 2, args=[tmp_path], timeout=60)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
