"""What the benchmarks share: finding the commands, and interleaving rounds."""

import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable

# Out of the checkout's root, where a ``python -c`` would import that ``emu``, and so could not be forked.
STARTED_IN = os.getcwd()
os.chdir(os.path.dirname(os.path.abspath(__file__)))


def command(name: str) -> str:
    """A command of this Python's environment."""
    found = shutil.which(name, path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    return found or sys.exit(f"{name} is missing: pip install '.[bench]'")


def mpirun(ranks: int) -> list[str]:
    return [command("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]


def emurun(ranks: int) -> list[str]:
    return [command("emurun"), "-n", str(ranks)]


def output_of(argv: list[str]) -> str:
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, timeout=1200).stdout


def interleave(rounds: int, unit: str, rows: dict[str, Callable[[], float]]) -> list[float]:
    """Measure each row once per round; print and return the medians."""
    samples = [[measure() for measure in rows.values()] for _ in range(rounds)]
    medians = []
    for name, values in zip(rows, zip(*samples, strict=True), strict=True):
        medians.append(statistics.median(values))
        print(f"{name:40} {medians[-1]:9.2f} {unit}   ({min(values):.2f} to {max(values):.2f})")
    return medians
