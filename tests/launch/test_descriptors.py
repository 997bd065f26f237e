"""A program may close every descriptor above 2, and reuse the numbers."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from support import EMU, EMURUN, run, started

import emu

PYTHON_PROGRAM = Path(__file__).parent / "programs/closes_descriptors.py"
C_PROGRAM = PYTHON_PROGRAM.with_suffix(".c")


def by_hand(folder, rank, *arguments):
    environment = {"EMU_JOB": str(folder), "RANK": str(rank), "WORLD_SIZE": "2"}
    return started(sys.executable, PYTHON_PROGRAM, folder, *arguments, env=environment)


def test_python_ranks_under_emurun(tmp_path):
    done = run(EMURUN, "-n", 2, PYTHON_PROGRAM, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n" * 2, "")


def test_python_ranks_without_a_launcher(tmp_path):
    with by_hand(tmp_path, 0) as first, by_hand(tmp_path, 1) as second:
        assert first.communicate() == second.communicate() == ("done\n", "")


@pytest.mark.ranks(2)
def test_pytest_ranks(tmp_path):
    runpy.run_path(str(PYTHON_PROGRAM))["main"](tmp_path)


def test_a_killed_rank_is_dead_while_its_forked_child_lives(tmp_path):
    with by_hand(tmp_path, 0) as waiter, by_hand(tmp_path, 1, "killed"):
        _, errors = waiter.communicate()
        assert waiter.returncode == 1
        assert "rank 1 was killed, crashed or called _exit()" in errors


@pytest.mark.parametrize("launcher", [[], [EMURUN]], ids=["alone", "emurun"])
def test_a_c_rank_stays_alive(compiled, tmp_path, launcher):
    own_file = tmp_path / "own"
    with started(*launcher, compiled(C_PROGRAM), own_file, env={"EMU_JOB": str(tmp_path)}) as process:
        assert process.stdout.readline() == "ready\n"
        status = run(EMU, "status", "--json", process.pid if launcher else tmp_path.as_posix()[:80])
        assert status.returncode == 0, status.stderr
        (job,) = json.loads(status.stdout)["jobs"]
        assert job["ranks"][0]["state"] == "alive"
        assert process.communicate("\n") == ("", "")
        assert process.returncode == 0


def test_the_stack_of_a_c_crash_goes_to_the_report_and_not_to_the_programs_file(compiled, tmp_path):
    own_file = tmp_path / "own"
    done = run(EMURUN, compiled(C_PROGRAM), own_file, "crash")
    assert "SIGABRT" in done.stderr and "abort(); // crash" in done.stderr
    assert own_file.read_bytes() == b""


@pytest.mark.ranks(1)  # for a process whose descriptors pytest does not need
def test_the_caller_of_emu_run(tmp_path):
    program = runpy.run_path(str(PYTHON_PROGRAM))
    assert emu.run(emu.rank, 2) == [0, 1]
    descriptors = program["take_over_descriptors"](tmp_path / "own")
    assert emu.run(emu.rank, 2) == [0, 1]
    program["assert_untouched"](tmp_path / "own", descriptors)
