"""Run a deadlock, a race, and two copies of a job at once, under real launchers. Those that are missing are left out.

The two copies have the same port or rank table, and their ranks arrive in random order. Each must get its own sum, or
be refused.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parent.parent / "tests/launch/programs"
PROGRAM = PROGRAMS / "under_any_launcher.py"
BIN = Path(sys.executable).parent


def launch_lines(mpich: str) -> dict[str, list[object]]:
    lines: dict[str, list[object]] = {
        "openmpi": [BIN / "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2],
        "mpich": [mpich, "-n", 2],
        "torchrun": [BIN / "torchrun", "--standalone", "--nproc-per-node", 2, "--no-python"],
        "loop": ["bash", PROGRAMS / "table_loop.sh", "table.json"],
        "fork": ["env", "WORKERS=fork"],
        "spawn": ["env", "WORKERS=spawn"],
    }
    return {name: [*line, sys.executable, PROGRAM] for name, line in lines.items() if shutil.which(str(line[0]))}


def start(*command: object) -> subprocess.Popen[str]:
    words = ["timeout", "120", *map(str, command)]
    return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def check_report(line: list[object], kind: str) -> None:
    lines = PROGRAM.read_text().splitlines()
    number = next(number for number, text in enumerate(lines, 1) if text.endswith(f"# HERE {kind}"))
    job = start(BIN / "emurun", "--check", *line, kind, 1)
    stderr = job.communicate()[1]
    assert job.returncode == 3 and f"emurun: {kind}" in stderr and f"{PROGRAM.name}:{number}" in stderr, stderr


def run_two_copies(line: list[object], rng: random.Random) -> int:
    """Returns how many were refused."""
    jobs = {}
    for value in (1, 100):
        front = [BIN / "emurun"] if rng.random() < 0.25 else []
        jobs[value] = start(*front, *line, "sum", value, *(f"{rng.uniform(0, 0.5):.2f}" for _ in range(2)))
    refused = 0
    for value, job in jobs.items():
        stdout, stderr = job.communicate()
        if "cannot be told apart" in stderr and not stdout:
            refused += 1
        else:
            expected = [f"{value} makes {2 * value} on rank {rank} of 2" for rank in range(2)]
            assert job.returncode == 0 and sorted(stdout.splitlines()) == expected, stdout + stderr
    return refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="LAUNCHER")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--mpich", default="mpiexec.hydra", metavar="PATH", help="MPICH's mpiexec")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run([BIN / "emu", "topo", "-n", "2", "--write", "table.json"], check=True, capture_output=True)
        for name, line in launch_lines(options.mpich).items():
            if name in (options.only or [name]):
                check_report(line, "deadlock")
                check_report(line, "race")
                rng = random.Random(name)
                refused = sum(run_two_copies(line, rng) for _ in range(options.runs))
                print(f"{name}: both reports; {options.runs} pairs of jobs, none mixed, {refused} refused", flush=True)


if __name__ == "__main__":
    main()
