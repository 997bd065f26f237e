"""The released Python names, and the pytest plugin's. A later release may add to them, and may not take any away."""

import sys

import pytest
from release import python_names
from release.outputs import pinned
from support import EMU, ROOT, run

import emu

JOB_OPTIONS = {
    "timeout": 90,
    "check": False,
    "faults": [],
    "seed": None,
    "notify_timeout": 80,
    "notify_mode": "stub",
    "device_memory": "512M",
    "servers": 2,
    "pods": 2,
    "soc": "910_93",
}


def test_names_members_and_signatures():
    assert list(python_names.breaks(pinned("python"), python_names.describe())) == []


@pytest.mark.parametrize(
    ("today", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, d=3, **options: None, True),
        (lambda a, b=1: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (None, False),
    ],
)
def test_only_a_change_that_stops_a_caller_is_a_break(today, is_compatible):
    old = python_names.describe_value(lambda a, b=1, *, c=2: None)
    problems = list(python_names.breaks({"f": old}, {"f": python_names.describe_value(today)}))
    assert (problems == []) == is_compatible, problems


def test_pyacl_calls_keep_their_forms():
    today = python_names.pyacl_forms((ROOT / "docs/calls.md").read_text())
    for name, old in pinned("pyacl").items():
        assert today[name]["inputs"][: len(old["inputs"])] == old["inputs"], name
        assert len(today[name]["outputs"]) == len(old["outputs"]), name


def test_pytest_options(pytestconfig):
    for option in ("--emu-seeds", "--emu-seed", "--emu-check", "--emu-timeout"):
        assert pytestconfig.getoption(option, default="missing") != "missing", option
    assert float(pytestconfig.getini("emu_timeout")) > 0


@pytest.mark.ranks([2], expect=None, rank_table=None, **JOB_OPTIONS)
def test_marker_and_communicator_options(emu_device):
    assert emu_device.memory_info()[1] == 512 << 20
    options = {"algorithm": "ring", "buffer_size": 1, "deterministic": True, "exec_timeout": 80, "expansion_mode": None}
    info = emu.exchange(emu.Communicator.root_info())[0]
    comm = emu.Communicator.from_root_info(info, emu.rank(), 2, name="pair", **options)
    assert (comm.name, comm.topology["serverNum"], comm.topology["superPodNum"]) == ("pair", 2, 2)
    assert emu.world(name="all", **options).size == 2


def test_options_of_run_and_emu_exec(emu_exec, tmp_path):
    table = tmp_path / "table.json"
    assert run(EMU, "topo", "-n", 2, "--write", table).returncode == 0
    assert emu.run(emu.rank, ranks=2, args=[], rank_table=None, **JOB_OPTIONS) == [0, 1]
    ran = emu_exec(2, sys.executable, "-c", "print('ok')", rank_table=table, expect=None)
    assert (ran.stdout, ran.stderr, ran.findings) == (["ok\n", "ok\n"], ["", ""], [])


def test_what_inject_gives(emu_device):
    failures = []
    fault = emu.inject("fail:type=memcpy", on_failure=failures.append)
    stream = emu_device.stream()
    stream.copy(emu_device.zeros(1), emu_device.zeros(1))
    with pytest.raises(emu.EmuError):
        stream.synchronize()
    (failure,) = failures
    assert fault.fired
    assert isinstance(failure.task_id, int)
    assert (failure.stream_id, failure.device_id, failure.retcode) == (stream.id, emu_device.id, 1)
