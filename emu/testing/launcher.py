"""The pytest process's side of a multi-rank test: ask the fork server for a job, and judge what comes back."""

from __future__ import annotations

import builtins
import collections
import functools
import itertools
import os
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import pytest

from emu.errors import EmuError
from emu.job.settings import parse_seconds
from emu.report.findings import KINDS, Finding, name_ranks
from emu.report.text import render
from emu.testing.client import ForkServer
from emu.testing.plugin import SIZE_PARAMETER
from emu.testing.protocol import JOB_OPTIONS, JobReply, JobRequest, make_request

Launched = tuple[JobReply, dict[tuple[int, int], list[str]]]  # and the output, by rank and descriptor
_SERVER = pytest.StashKey[ForkServer]()
_OPTIONS = ["expect", *JOB_OPTIONS]
_MEMORY_ERRORS = ("race", "use-after-free", "uninitialized-read")
_FAILURES_SHOWN = 3
_serials = itertools.count()


@dataclass
class Setup:
    """What the server needs to collect the same tests."""

    args: list[str]
    basetemp: str
    workerinput: dict[str, Any]


@dataclass
class Work:
    names: tuple[str, ...]  # the test's node id, in parts
    file: str
    tmp_path: str


@dataclass
class RankResult:
    outcome: str = "passed"  # or "failed", "skipped", "xfailed"
    text: str = ""
    is_consequence: bool = False
    passed_strictly: bool = False
    sections: list[tuple[str, str]] = field(default_factory=list)
    properties: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[tuple[str, str, str, int]] = field(default_factory=list)  # category, message, file, line


def names_of(item: pytest.Item) -> tuple[str, ...]:
    """Unlike the node id itself, xdist never adds to these."""
    return (str(item.path), *item.parent.nodeid.split("::")[1:], item.name) if item.parent else (item.name,)


def run_on_ranks(item: pytest.Item) -> None:
    marker = item.get_closest_marker("ranks")
    assert marker
    for each in getattr(getattr(item, "callspec", None), "marks", ()):
        marker = each if each.name == "ranks" else marker
    if len(marker.args) != 1 or not marker.kwargs.keys() <= {*_OPTIONS}:
        _fail(
            f"ranks() takes a number of ranks, or a list of them, and the options {', '.join(_OPTIONS)}; not {marker}"
        )
    sizes = getattr(getattr(item, "callspec", None), "params", {}).get(SIZE_PARAMETER, marker.args[0])
    if sizes is not marker.args[0] and not isinstance(marker.args[0], list | tuple | range):
        _fail("this test has a list of sizes, so its parameters cannot have a ranks() mark of their own")
    sizes = sizes if isinstance(sizes, list | tuple | range) else [sizes]  # unittest cannot be parametrized
    run_as_test(item, sizes, dict(marker.kwargs), functools.partial(_launch, item))


def run_as_test(
    item: pytest.Item, sizes: Sequence[int], options: dict[str, Any], launch: Callable[[JobRequest], Launched]
) -> Launched:
    """Run a job for each size and seed, and fail the test unless each goes as expected. Returns the last."""
    options.setdefault("check", item.config.getoption("emu_check"))
    if unknown := options.keys() - {*_OPTIONS}:
        _fail(f"the options are {', '.join(_OPTIONS)}, not {min(unknown)}")
    expect = options.pop("expect", None)
    if expect not in (None, *KINDS):
        _fail(f"expect= must be one of {', '.join(KINDS)}, not {expect!r}")
    launched: Launched = (JobReply(0, [], "", {}), {})
    for size, seed in itertools.product(sizes, _seeds(item.config, options.get("seed"))):
        try:
            request = make_request(size, item.nodeid, **{**options, "seed": seed, "timeout": _timeout(item, options)})
            reply, output = launched = launch(request)
        except EmuError as error:
            problem = str(error)
        else:
            problem = _judge(item, reply, expect, request.size)
            _attach(item, reply, output)
        if problem and seed is not None:
            test = "::".join([os.path.relpath(item.path, item.config.invocation_params.dir), *names_of(item)[1:]])
            problem += f"\n\nIt failed under seed {seed}. To rerun it: pytest --emu-seed {seed} {shlex.quote(test)}"
        if problem:
            _fail(problem)
    return launched


def _fail(text: str) -> NoReturn:
    pytest.fail(text, pytrace=False)


def _seeds(config: pytest.Config, own: int | None) -> Sequence[int | None]:
    if (seed := config.getoption("emu_seed")) is not None:
        return [seed]
    count = config.getoption("emu_seeds")
    return range(count) if count and own is None else [own]


def _timeout(item: pytest.Item, options: dict[str, Any]) -> Any:
    if options.get("timeout") is not None:
        return options["timeout"]
    try:
        return parse_seconds(item.config.getoption("emu_timeout") or item.config.getini("emu_timeout"))
    except ValueError as error:
        raise EmuError(f"emu_timeout: {error}") from None


def _launch(item: pytest.Item, request: JobRequest) -> Launched:
    config = item.config
    if not hasattr(config, "_tmp_path_factory"):
        raise EmuError("multi-rank tests need pytest's tmpdir plugin")
    base: Path = config._tmp_path_factory.getbasetemp()  # as xdist finds it
    server = config.stash.get(_SERVER, None)
    if server is None or not server.is_usable:
        args = list(map(str, config.invocation_params.args))
        end = args.index("--") if "--" in args else len(args)
        args[end:end] = [
            flag for flag, option in (("-s", "capture"), ("--no-cov", "no_cov")) if option in config.option
        ]
        worker = getattr(config, "workerinput", {"workerid": "master", "workercount": 1, "testrunuid": base.name})
        server = ForkServer(
            "emu.testing.pytest_server", Setup(args, str(base), worker), str(config.invocation_params.dir)
        )
        config.stash[_SERVER] = server
        config.add_cleanup(server.close)
    folder = re.sub(r"\W", "_", item.name)[:30]
    request.work = Work(names_of(item), str(item.path), str(base / f"{folder}-ranks{next(_serials)}"))
    output: dict[tuple[int, int], list[str]] = collections.defaultdict(list)

    def on_line(rank: int, fd: int, text: str) -> None:
        if config.getoption("capture", "no") == "no":
            print(text, end="", file=sys.stdout if fd == 1 else sys.stderr)
        else:
            output[rank, fd].append(text)

    return server.run(request, on_line), output


def _attach(item: pytest.Item, reply: JobReply, output: dict[tuple[int, int], list[str]]) -> None:
    """Put what the ranks printed, logged, recorded and warned of on the test's report."""
    item._report_sections[:] = [each for each in item._report_sections if "(rank " not in each[1]]  # an earlier seed's
    for (rank, fd), texts in sorted(output.items()):
        item.add_report_section("call", f"{'stdout' if fd == 1 else 'stderr'} (rank {rank})", "".join(texts))
    results: list[tuple[int, RankResult]] = sorted(reply.results.items())
    for rank, result in results:
        for title, text in result.sections:
            item.add_report_section("call", f"{title} (rank {rank})", text)
        item.user_properties += [each for each in result.properties if each not in item.user_properties]
    for category, message, file, line in dict.fromkeys(each for _, result in results for each in result.warnings):
        warning = warnings.WarningMessage(message, getattr(builtins, category, UserWarning), file, line)
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": warning, "nodeid": item.nodeid, "when": "runtest", "location": None}
        )


def _judge(item: pytest.Item, reply: JobReply, expect: str | None, size: int) -> str:
    """Why the test failed; nothing if it passed. A skip or an expected failure on any rank is raised."""
    results: dict[int, RankResult] = dict(sorted(reply.results.items()))
    failures: dict[str, list[int]] = {}
    for rank, result in results.items():
        if result.outcome == "failed" and not result.is_consequence:
            failures.setdefault(result.text, []).append(rank)
    kinds = [finding.kind for finding in reply.findings]
    for result in () if failures or "rank-failed" in kinds else results.values():
        if result.outcome == "xfailed":
            pytest.xfail(result.text)
        if result.outcome == "skipped":
            raise pytest.skip.Exception(result.text, _use_item_location=True)
    errors = [finding for finding in reply.findings if finding.severity == "error"]
    if expect == "rank-failed":  # one failure, and not another beside it
        as_expected = [finding.kind for finding in errors] == [expect]
    else:
        # Whether a memory error also makes a rank fail depends on the run.
        effects = {expect, "rank-failed"} if expect in _MEMORY_ERRORS else {expect}
        as_expected = expect in kinds and (expect in _MEMORY_ERRORS or not failures)
        as_expected &= all(finding.kind in effects for finding in errors)
    if as_expected:
        report_warnings([each for each in reply.findings if each.severity == "warning" and each.kind != expect])
        return ""
    silent = [rank for rank in range(size) if rank not in results]
    if not (reply.status or expect or silent):
        report_warnings(reply.findings)
        marked_here = item.get_closest_marker("xfail")  # then pytest sees to it
        return "[XPASS(strict)]" * (not marked_here and all(result.passed_strictly for result in results.values()))
    parts = [f"expected a finding of kind {expect!r}, but got {', '.join(kinds) or 'none'}"] if expect else []
    if silent and not reply.status:
        parts.append(f"{name_ranks(silent)} exited before the test had finished")
    parts += [render(reply.findings), reply.remark]
    for text, ranks in list(failures.items())[:_FAILURES_SHOWN]:
        parts.append(f"{f' {name_ranks(ranks)} ':-^70}\n{text}")
    return "\n\n".join(filter(None, parts))


def report_warnings(findings: Sequence[Finding], *, strictly: bool = False) -> None:
    """A fault that never fired fails the test, which has then not tested what it says."""
    if unfired := [finding for finding in findings if strictly or finding.kind == "unfired-fault"]:
        _fail(render(unfired))
    for finding in findings:
        warnings.warn(render([finding]).removeprefix("warning: "), RuntimeWarning, stacklevel=1)
