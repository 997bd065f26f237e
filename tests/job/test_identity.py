import sys
import uuid

import pytest
from support import names_of, run, started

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
    assert who.job not in (None, identify({**environ, mark: "9"}).job)
    assert identify({**environ, "EMU_JOB": "mine"})[:4] == (job_id("mine"), "mine", 2, 4)


@pytest.mark.parametrize("environ", [{}, {"RANK": "1", "WORLD_SIZE": "2"}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}])
def test_otherwise_a_process_is_a_job_of_its_own(environ):
    assert identify(environ)[:4] == (None, "", 0, 1)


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


def test_ranks_started_by_hand_meet_under_any_name_and_each_is_claimed_once(program):
    name = f"../my job/é $(x) {uuid.uuid4()}"
    path = program("print(emu.rank(), flush=True); print(emu.exchange(emu.rank() * 10))")

    def env(rank, size=2):
        return {"EMU_JOB": name, "RANK": str(rank), "WORLD_SIZE": str(size)}

    with started(sys.executable, path, env=env(0)) as first:
        assert first.stdout.readline() == "0\n"
        assert f"already claimed by pid {first.pid}" in run(sys.executable, path, env=env(0)).stderr
        assert "has 2 ranks" in run(sys.executable, path, env=env(1, 3)).stderr
        assert run(sys.executable, path, env=env(1)).stdout == "1\n[0, 10]\n"
        assert first.communicate()[0] == "[0, 10]\n"
    assert not names_of(f"{job_id(name):08x}")


def test_a_named_job_restarts_right_after_kill_9(program):
    env = {"EMU_JOB": str(uuid.uuid4())}
    path = program("n = emu.device().notify(); print(n.id, flush=True); sys.stdin.read()")
    with started(sys.executable, path, env=env) as first:
        assert first.stdout.readline() == "0\n"
    assert run(sys.executable, path, env=env).stdout == "0\n"
    assert not names_of(f"{job_id(env['EMU_JOB']):08x}")
