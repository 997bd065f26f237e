"""However a job ends, no process and no name is left."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from support import EMU, EMURUN, ROOT, is_gone, names_of, run, started, until, with_own_shm

BUSY = Path(__file__).parent / "programs/busy.py"


@contextlib.contextmanager
def busy_job(*arguments, wrapper=()):
    with started(EMURUN, "-n", 3, *wrapper, BUSY, *arguments) as launcher:
        job, *pids = launcher.stdout.readline().split()
        assert names_of(job)
        yield launcher, job, list(map(int, pids))


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("1 / 0", 1),
        ("os._exit(9)", 9),
        ("os.abort()", 134),
        ("kill", 137),
        ("SIGINT", 130),
        ("SIGTERM", 143),
    ],
)
def test_nothing_is_left(ending, status):
    with busy_job("helper") as (launcher, job, pids):
        if ending == "kill":
            os.kill(pids[1], signal.SIGKILL)
        elif ending.startswith("SIG"):
            launcher.send_signal(getattr(signal, ending))
        else:
            print(ending, file=launcher.stdin, flush=True)
        assert launcher.wait() == status
        assert all(map(is_gone, pids)) and not names_of(job)


def test_after_success_nothing_of_ours_is_left():
    with busy_job() as (launcher, job, pids):
        print("pass", file=launcher.stdin, flush=True)
        assert launcher.wait() == 0
        assert all(map(is_gone, pids)) and not names_of(job)


def test_a_child_that_outlives_a_successful_rank_finishes_its_file_and_its_output(tmp_path):
    os.mkfifo(tmp_path / "go")
    script = "(read _ < go; echo late; echo whole > file) &"
    with started(EMURUN, "-n", 1, "sh", "-c", script, cwd=tmp_path) as launcher:
        assert launcher.wait() == 0
        (tmp_path / "go").write_text("\n")
        assert launcher.stdout.read() == "late\n" and "have left 'sh' (pid" in launcher.stderr.read()
    assert (tmp_path / "file").read_text() == "whole\n"


def test_ranks_that_are_stopped_or_ignore_sigterm_are_ended():
    with busy_job("stubborn") as (launcher, job, pids):
        os.kill(pids[2], signal.SIGSTOP)
        launcher.terminate()
        assert launcher.wait() == 143
        assert all(map(is_gone, pids)) and not names_of(job)


@pytest.mark.parametrize("wrapper", [(), ("sh", "-c", '"$@"; :', "sh", sys.executable)], ids=["child", "grandchild"])
def test_ranks_end_with_the_launcher_and_the_next_launch_sweeps(wrapper):
    with busy_job(wrapper=wrapper) as (launcher, job, pids):
        launcher.kill()
        until(lambda: all(map(is_gone, pids)))
    assert run(EMURUN, "true").returncode == 0
    until(lambda: not names_of(job))  # another test's launch may be in the middle of sweeping it


def test_a_job_without_a_launcher_that_is_killed_leaves_no_names(program):
    path = program("x = emu.device().zeros(9999); assert len(os.listdir('/dev/shm')) > 1; os.kill(os.getpid(), 15)")
    done = with_own_shm(f'{sys.executable} {path}; echo $?; while [ "$(ls /dev/shm)" ]; do sleep 0.05; done')
    assert done.stdout == "143\n"


def test_clean_removes_dead_jobs_and_nothing_else(program):
    path = program("""
        from emu.job.job import Job, JobSpec, Settings, Topology
        as_a_launcher = Job.start(JobSpec(Topology.even(1), Settings(), ""), launcher=True); os.kill(os.getpid(), 9)
    """)
    done = with_own_shm(
        f"touch /dev/shm/hccl-dmem-00001234-5f000000-00000001; python {path}; emu clean; emu clean; ls /dev/shm"
    )
    removed, again, left = done.stdout.splitlines()
    assert removed.startswith("removed ") and again == "nothing to remove"
    assert left == "hccl-dmem-00001234-5f000000-00000001"


def test_jobs_side_by_side_never_touch_each_other():
    with busy_job() as (survivor, job, _), contextlib.ExitStack() as stack:
        before = set(names_of(job))
        rings = [
            stack.enter_context(started(EMURUN, "-n", 3, ROOT / "examples/ring_allreduce.py", "--mib", 1))
            for _ in range(3)
        ]
        with busy_job() as (victim, _, _):
            victim.kill()
        assert run(EMU, "clean").returncode == 0
        assert [ring.communicate()[0][:3] for ring in rings] == ["ok:"] * 3
        assert before <= set(names_of(job))
        survivor.communicate("pass\n")
        assert survivor.returncode == 0


def test_a_forked_child_does_not_keep_a_dead_rank_alive(program):
    path = program(
        "key = emu.device().notify().export(); child = os.fork(); child or print(key[:8], flush=True); input()"
    )
    with started(sys.executable, path) as parent:
        job = parent.stdout.readline().strip()
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
        parent.wait()
        run(EMU, "clean")
        until(lambda: not names_of(job))
        assert not is_gone(child.pid)


def test_children_that_the_shell_gave_the_launcher_are_spared():
    pid = int(run("sh", "-c", f"sleep 100 >/dev/null 2>&1 & echo $!; exec {EMURUN} false").stdout)
    assert not is_gone(pid)
    os.kill(pid, signal.SIGKILL)


def test_ctrl_z_stops_the_ranks_too():
    with busy_job() as (launcher, _, pids):
        launcher.send_signal(signal.SIGTSTP)
        until(lambda: {psutil.Process(pid).status() for pid in (*pids, launcher.pid)} == {psutil.STATUS_STOPPED})
        launcher.send_signal(signal.SIGCONT)
        launcher.communicate("pass\n")
        assert launcher.returncode == 0
