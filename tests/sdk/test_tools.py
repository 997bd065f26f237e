"""What launch scripts and debugging sessions use: npu-smi, and the log of calls."""

import sys

import pytest
from support import EMURUN, ROOT, run

COUNTS = """
npu-smi info -l | grep 'Total Count' | awk '{print $4}'
npu-smi info -l | grep -c 'NPU ID'
npu-smi info -m | grep -c Ascend
npu-smi info | grep -c -E '^\\| [0-9]+ +910'
python -c 'import acl; acl.init(); print(acl.rt.get_device_count()[0])'
"""


@pytest.mark.parametrize(("options", "count"), [([], 8), (["-n", 1, "--rank-table", "one.json"], 12)])
def test_scripts_count_the_devices_that_programs_see(emu_sdk, tmp_path, options, count):
    server = '{"server_id": "a", "device": [{"device_id": "11", "rank_id": "0"}]}'
    (tmp_path / "one.json").write_text(
        f'{{"version": "1.0", "status": "completed", "server_count": "1", "server_list": [{server}]}}'
    )
    script = f". {emu_sdk}/set_env.sh\n{COUNTS.replace('python', sys.executable)}"
    done = run(EMURUN, *options, "bash", "-c", script, cwd=tmp_path)
    assert done.stdout.split() == [str(count)] * 5, done.stderr


def test_npu_smi_names_the_chip_and_refuses_what_it_lacks(emu_sdk):
    assert "Ascend 310P3" in run(emu_sdk / "bin/npu-smi", "info", "-m", env={"EMU_SOC": "310P3"}).stdout
    done = run(emu_sdk / "bin/npu-smi", "info", "-t", "temp")
    assert done.returncode == 2 and "'npu-smi info -t temp' is not emulated" in done.stderr


def test_the_log_level_prints_each_call_with_its_result(program):
    path = program("""
        from emu import acl
        acl.init(); acl.rt.set_device(0)
        print(hex(acl.rt.malloc(64, 0)[0]))
        acl.rt.set_device(99)
    """)
    done = run(sys.executable, path, env={"ASCEND_GLOBAL_LOG_LEVEL": "1", "ASCEND_SLOG_PRINT_TO_STDOUT": "1"})
    assert done.stderr.splitlines()[1:] == [
        "emu: rank 0, prog.py:3: aclrtSetDevice(deviceId=0) returned 0",
        f"emu: rank 0, prog.py:4: aclrtMalloc(size=64, policy=0) returned 0: devPtr={done.stdout.strip()}",
        "emu: rank 0, prog.py:5: aclrtSetDevice(deviceId=99) returned 107001: "
        "there is no device 99: this process sees devices 0 to 7",
    ]
    assert not run(sys.executable, path, env={"ASCEND_GLOBAL_LOG_LEVEL": "3"}).stderr
    assert not run(
        sys.executable, path, env={"ASCEND_GLOBAL_LOG_LEVEL": "1", "ASCEND_SLOG_PRINT_TO_STDOUT": "0"}
    ).stderr


def test_calls_from_c_are_logged_with_their_lines(compiled):
    done = run(compiled(ROOT / "examples/host/all_reduce.cpp"), env={"ASCEND_GLOBAL_LOG_LEVEL": "0"})
    calls = [line for line in done.stderr.splitlines() if "HcclAllReduce(sendBuf=0x" in line]
    assert len(calls) == 8 and all("all_reduce.cpp:" in line and line.endswith(" returned 0") for line in calls)
