"""Running a compiled program as the ranks of a job, from a test."""

import collections
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from emu.launch.lines import is_launcher, is_shell_script
from emu.launch.output import STDERR, STDOUT
from emu.sdk.build import SEARCH_PATHS
from emu.testing.functions import function_server
from emu.testing.launcher import Launched, RankResult, run_as_test
from emu.testing.protocol import Command, JobRequest


class Ran(NamedTuple):
    """What each rank printed, and the findings as a JSON report has them."""

    stdout: list[str]
    stderr: list[str]
    findings: list[dict[str, Any]]


def run_executable(
    item: pytest.Item,
    sdk: Path,
    ranks: int,
    *command: str | os.PathLike[str],
    env: Mapping[str, object] | None = None,
    **options: Any,
) -> Ran:
    __tracebackhide__ = True
    if not command:
        pytest.fail("emu_exec takes a number of ranks, and then a program and its arguments", pytrace=False)
    environ = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    launch = functools.partial(_launch, sdk, list(map(str, command)))
    reply, output = run_as_test(item, [ranks], options, environ, launch)
    return Ran(
        stdout=["".join(output[rank, STDOUT]) for rank in range(ranks)],
        stderr=["".join(output[rank, STDERR]) for rank in range(ranks)],
        findings=[finding.to_json() for finding in reply.findings],
    )


def _launch(sdk: Path, command: list[str], request: JobRequest) -> Launched:
    for variable, folder in SEARCH_PATHS.items():
        request.environ[variable] = os.pathsep.join(filter(None, [str(sdk / folder), request.environ.get(variable)]))
    request.work = Command(command)
    request.is_launch_line = request.size == 1 and (is_launcher(command) or is_shell_script(command))
    output: dict[tuple[int, int], list[str]] = collections.defaultdict(list)
    with function_server() as server:
        reply = server.run(request, lambda rank, fd, text: output[rank, fd].append(text))
    reply.results = {rank: RankResult() for rank in range(request.size)}  # a program reports only its exit status
    return Launched(reply, output)
