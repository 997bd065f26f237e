"""``emu bench``: its command line, which starts a job of ``emu.cli.bench_rank``."""

from __future__ import annotations

import argparse
import json
import math
import os
from collections.abc import Callable

from emu.cli import emurun
from emu.cli.options import add_topology_options, checked, rank_table, topology_settings
from emu.errors import EmuError
from emu.job.identity import identify
from emu.job.settings import parse_bytes, parse_count

OPERATIONS = ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "scatter", "all_to_all")
# The fields of bench_rank.Plan. That module loads NumPy, which emurun must be the first to do.
_PASSED_ON = (
    "operation",
    "minbytes",
    "maxbytes",
    "stepbytes",
    "stepfactor",
    "datatype",
    "op",
    "root",
    "iters",
    "warmup_iters",
    "check",
)


def _parse_operation(text: str) -> str:
    """Also takes the names of hccl_test's programs, such as ``all_reduce_test`` and ``alltoall_test``."""
    for name in OPERATIONS:
        if text.lower().removesuffix("_test").replace("_", "") == name.replace("_", ""):
            return name
    raise ValueError(f"expected one of {', '.join(OPERATIONS)}, not {text!r}")


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and int(text) >= least):
            raise ValueError(f"expected a whole number from {least}, not {text!r}")
        return int(text)

    return checked(parse)


def add_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    size = checked(parse_bytes)
    add("operation", nargs="?", default="all_reduce", type=checked(_parse_operation), help=", ".join(OPERATIONS))
    add("-p", "--npus", type=checked(parse_count), metavar="N", help="ranks to start (8), unless this is one of a job")
    add("-b", "--minbytes", type=size, metavar="SIZE", help="the first size of the larger buffer (8K)")
    add("-e", "--maxbytes", type=size, metavar="SIZE", help="the last (16M)")
    add("-f", "--stepfactor", type=float, default=2, metavar="F", help="multiply the size by F each time (2)")
    add("-i", "--stepbytes", type=size, metavar="SIZE", help="or add this")
    add("-d", "--datatype", default="fp32", metavar="TYPE", help="int8, int32, fp16, bfp16, fp32 (default), ...")
    add("-o", "--op", default="sum", choices=("sum", "prod", "max", "min"))
    add("-r", "--root", type=_at_least(0), default=0)
    add("-n", "--iters", type=_at_least(1), default=20, metavar="N", help="timed calls for each size (20)")
    add("-w", "--warmup_iters", type=_at_least(0), default=5, metavar="N", help="calls before those (5)")
    add("-c", "--check", type=int, choices=(0, 1), default=1, help="check the result against NumPy (1)")
    add_topology_options(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    options.minbytes = options.minbytes or min(8 << 10, options.maxbytes or math.inf)
    options.maxbytes = options.maxbytes or max(16 << 20, options.minbytes)
    if options.minbytes > options.maxbytes or not 1 < options.stepfactor < math.inf:
        raise EmuError("-b must not exceed -e, and -f must be above 1")
    plan = json.dumps({name: getattr(options, name) for name in _PASSED_ON})
    if identify(os.environ).size > 1:  # a launcher has started this process as one of the ranks
        from emu.cli.bench_rank import main

        return main(plan)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in topology_settings(options).items() if value]
    count = ["-n", str(options.npus or 8)] if options.npus or not rank_table(options, {}) else []
    return emurun.main([*count, *flags, "-m", "emu.cli.bench_rank", plan])
