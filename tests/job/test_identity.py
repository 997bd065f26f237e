import os
import sys
import uuid

import pytest
from support import names_of, run, started, until

from emu import EmuError
from emu.job.admission import job_id
from emu.job.identity import identify
from emu.job.settings import Settings, parse_bytes

MPIRUN = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "prterun-host-1@1"}
TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "none"}
SLURM = {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "77"}


@pytest.mark.parametrize(
    ("environ", "mark"), [(MPIRUN, "PMIX_NAMESPACE"), (TORCHRUN, "MASTER_PORT"), (SLURM, "SLURM_JOB_ID")]
)
def test_other_launchers_imply_a_job(environ, mark):
    who = identify(environ)
    assert (who.rank, who.size) == (2, 4)
    assert who.key != identify({**environ, mark: "9"}).key
    named = identify({**environ, "EMU_JOB": "mine"})
    assert (named.key, named.rank, named.size) == ("mine", 2, 4)


@pytest.mark.parametrize("environ", [{}, {"RANK": "1", "WORLD_SIZE": "2"}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}])
def test_otherwise_a_process_is_a_job_of_its_own(environ):
    who = identify(environ)
    assert (who.name, who.rank, who.size) == ("", 0, 1)


@pytest.mark.parametrize(("outer", "inner"), [(TORCHRUN, MPIRUN), (MPIRUN, TORCHRUN), (SLURM, MPIRUN)])
def test_the_nearest_launchers_variables_win(outer, inner):
    inner = {name: "1" if value == "2" else value for name, value in inner.items()}
    show = "import os; from emu.job.identity import identify; print(identify(os.environ).rank)"
    script = " ".join([*(f"{name}={value}" for name, value in inner.items()), '"$@"; true'])
    assert run("sh", "-c", script, "sh", sys.executable, "-c", show, env=outer).stdout == "1\n"


def test_commands_typed_into_the_shell_of_srun_pty_are_jobs_of_their_own():
    show = "import emu; print(emu.rank(), emu.world_size())"
    on_terminal = f"import pty, sys; pty.spawn([sys.executable, '-c', {show!r}])"
    assert run(sys.executable, "-c", on_terminal, env={**SLURM, "SLURM_PTY_PORT": "1"}).stdout.split() == ["0", "1"]


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({**TORCHRUN, "RANK": "4"}, "RANK='4' and WORLD_SIZE='4'"),
        ({**TORCHRUN, "WORLD_SIZE": "many"}, "'many'"),
        ({**MPIRUN, "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "several machines"),
    ],
)
def test_a_bad_environment_is_named(environ, message):
    with pytest.raises(EmuError, match=message):
        identify(environ)


def test_settings_come_from_arguments_then_the_environment():
    environ = {"EMU_NOTIFY_TIMEOUT": "3", "EMU_NOTIFY_MODE": "Hardware", "EMU_DEVICE_MEMORY": "1.5 GiB"}
    assert Settings.from_environment(environ, notify_timeout=5, notify_mode=None) == Settings(5, "hardware", 3 << 29)
    assert [parse_bytes(text) for text in ("100", "4k", "2MB")] == [100, 4096, 2 << 20]
    with pytest.raises(EmuError, match=r"EMU_NOTIFY_TIMEOUT: .*'20s'"):
        Settings.from_environment({"EMU_NOTIFY_TIMEOUT": "20s"})


def test_ranks_started_by_hand_meet_under_any_name(program):
    name = f"../my job/é $(x) {uuid.uuid4()}"
    path = program("print(emu.rank(), flush=True); print(emu.exchange(emu.rank() * 10))")

    def env(rank, size=2):
        return {"EMU_JOB": name, "RANK": str(rank), "WORLD_SIZE": str(size)}

    with started(sys.executable, path, env=env(0)) as first:
        assert first.stdout.readline() == "0\n"
        assert "has 2 ranks" in run(sys.executable, path, env=env(1, 3)).stderr
        assert run(sys.executable, path, env=env(1)).stdout == "1\n[0, 10]\n"
        assert first.communicate()[0] == "[0, 10]\n"
    until(lambda: not names_of(f"{job_id(name):08x}"))


def test_a_second_claim_of_a_rank_fails_both(program):
    path = program("print(emu.rank(), flush=True); emu.barrier()")
    env = {"EMU_JOB": str(uuid.uuid4()), "RANK": "0", "WORLD_SIZE": "2"}
    with started(sys.executable, path, env=env) as first:
        assert first.stdout.readline() == "0\n"
        for stderr in (run(sys.executable, path, env=env).stderr, first.communicate()[1]):
            assert f"claimed by pid {first.pid} and by pid" in stderr and "EMU_JOB" in stderr
        assert first.returncode == 1


def test_ranks_in_different_pid_namespaces_are_refused(program):
    container = ["unshare", "-rpf", "--mount-proc"]
    if run(*container, "true").returncode or os.geteuid():
        pytest.skip("cannot make a pid namespace with the same user here")
    path = program("print(emu.rank(), flush=True); emu.barrier()")
    env = {"EMU_JOB": str(uuid.uuid4()), "WORLD_SIZE": "2"}
    with started(sys.executable, path, env={**env, "RANK": "0"}) as first:
        assert first.stdout.readline() == "0\n"
        for stderr in (run(*container, sys.executable, path, env={**env, "RANK": "1"}).stderr, first.communicate()[1]):
            assert "different pid namespaces" in stderr


def test_a_named_job_restarts_right_after_kill_9(program):
    env = {"EMU_JOB": str(uuid.uuid4())}
    path = program("n = emu.device().notify(); print(n.id, flush=True); sys.stdin.read()")
    with started(sys.executable, path, env=env) as first:
        assert first.stdout.readline() == "0\n"
    assert run(sys.executable, path, env=env).stdout == "0\n"
    assert not names_of(f"{job_id(env['EMU_JOB']):08x}")
