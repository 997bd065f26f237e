import pytest
from support import EMU, EMURUN, run

from emu.cli.bench import OPERATIONS


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.sampled(3)
def test_each_operation_is_timed_and_checked(operation):
    done = run(
        EMU,
        "bench",
        operation,
        "-p",
        3,
        "-b",
        "3K",
        "-e",
        "48K",
        "-f",
        4,
        "-d",
        "int32",
        "-o",
        "prod",
        "-r",
        1,
        "-n",
        2,
        "-w",
        1,
    )
    rows = [line.split() for line in done.stdout.splitlines()[2:]]
    assert [(row[0], row[-1]) for row in rows] == [(size, "success") for size in ("3072", "12288", "49152")], (
        done.stderr
    )
    assert all(
        float(algorithm) == pytest.approx(int(size) / float(us) / 1e3, rel=0.01, abs=1e-4)
        for size, us, algorithm, *_ in rows
    )


def test_it_joins_a_job_that_started_it_and_refuses_what_the_chip_lacks():
    assert "on 2 ranks" in run(EMURUN, "-n", 2, EMU, "bench", "-e", 64).stdout
    done = run(EMU, "bench", "-p", 2, "-d", "fp64")
    assert done.returncode == 2 and "no all_reduce of float64" in done.stderr
