"""How time and memory grow when a job does ten times as much, with and without ``--check``.

    python benchmarks/growth.py [--size N] [KIND ...]

The kinds are the functions of ``growth_rank.py``. The time is the CPU time of the launcher and its ranks, and the
memory is the peak of the largest of them. The exit status is 1 if either grows more than 15 times.
"""

import argparse
import os
import subprocess
import sys
from typing import NamedTuple

from common import emurun
from growth_rank import KINDS

LIMIT = 15
FOUND_SOMETHING = 3  # emurun's exit status


class Cost(NamedTuple):
    seconds: float
    mib: float


def measure(kind: str, size: int, options: list[str]) -> Cost:
    argv = [*emurun(KINDS[kind].ranks), *options, "growth_rank.py", kind, str(size)]
    job = subprocess.Popen(argv, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    job.returncode = os.waitstatus_to_exitcode(status)
    expected = FOUND_SOMETHING if options and KINDS[kind].is_faulty else 0
    if job.returncode != expected:
        sys.exit(f"{' '.join(argv)} exited with status {job.returncode}, not {expected}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=1000, help="the smaller of the two sizes")
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"no such kind: {', '.join(sorted(unknown))}")
    worst = 0.0
    for kind in args.kinds or KINDS:
        for options in ([], ["--check"]):
            small = measure(kind, args.size, options)
            large = measure(kind, 10 * args.size, options)
            time_ratio = large.seconds / small.seconds
            memory_ratio = large.mib / small.mib
            worst = max(worst, time_ratio, memory_ratio)
            print(
                f"{' '.join([kind, *options]):34}"
                f"{small.seconds:6.2f} to {large.seconds:6.2f} s {time_ratio:5.1f}x"
                f"{small.mib:8.0f} to {large.mib:4.0f} MiB {memory_ratio:5.1f}x",
                flush=True,
            )
    return 1 if worst > LIMIT else 0


if __name__ == "__main__":
    sys.exit(main())
