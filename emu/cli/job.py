"""Running the job that emurun's command line describes, and reporting on it. Importing this loads NumPy."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import os
import shlex
import sys
from collections.abc import Sequence

from emu.cli.options import Section, topology_settings
from emu.job.settings import Settings
from emu.launch.outcome import OUTPUT_FAILED, TIMED_OUT, Outcome
from emu.launch.output import STDERR, Terminal
from emu.launch.parents import SecondParent
from emu.launch.programs import program_for
from emu.launch.reports import check_outputs, empty, write_report, write_trace
from emu.launch.supervisor import JobPlan, run_job
from emu.report.findings import Finding
from emu.report.text import render, wants_colour

_FINDINGS_SHOWN = 5
# Seconds for which the reader of our output may take nothing, once the job has been ended from outside.
_PATIENCE_AFTER_TIMEOUT = 5.0
_PATIENCE_AFTER_SIGNAL = 0.5


def run_command(options: argparse.Namespace, sections: Sequence[Section], second_parent: SecondParent | None) -> int:
    """Returns emurun's exit status."""
    outputs = [("--report", path) for path in options.report]
    if options.trace is not None:
        outputs.append(("--trace", options.trace))
    check_outputs(outputs)
    plan = _plan(options, sections, second_parent)
    size = sum(section.count for section in sections)
    console = _Console(
        Terminal(size, tag=options.tag_output, merge=options.merge_stderr, folder=options.output_filename)
    )
    for _, path in outputs:
        empty(path)
    outcome = run_job(plan, console.terminal, console.show)
    problems = _finish_output(console.terminal, outcome)
    for finding in outcome.findings[:_FINDINGS_SHOWN]:
        console.show(finding)
    if (hidden := len(outcome.findings) - _FINDINGS_SHOWN) > 0:
        console.say(f"\nemurun: and {hidden} more; --report has them all")
    problems += _write_files(options, plan, outcome)
    for remark in filter(None, [outcome.remark, *problems]):
        console.say(f"emurun: {remark}")
    return outcome.status or (OUTPUT_FAILED if problems else 0)


def _plan(options: argparse.Namespace, sections: Sequence[Section], second_parent: SecondParent | None) -> JobPlan:
    settings = Settings.from_environment(
        {**os.environ, **sections[0].environment},
        notify_timeout=options.notify_timeout,
        notify_mode=options.notify_mode,
        device_memory=options.device_memory,
        seed=options.seed,
        stall_after=options.stall_after,
        fail_on_stall=options.fail_on_stall,
        faults=";".join(options.fault) or None,
        **topology_settings(options),
    )
    settings = dataclasses.replace(
        settings,
        keep_going=options.keep_going,
        debug_rank=options.debug_rank,
        collects_output=options.tag_output or options.output_filename is not None,
    )
    if options.count:  # without it, a single program may start ranks of its own
        settings.check_size(sum(section.count for section in sections))
    checking = {"EMU_LAUNCHED_CHECK": "1"} if options.check else {}  # for ``import emu`` in a rank that is no fork
    return JobPlan(
        programs=[
            program_for(section.count, section.command, {**section.environment, **checking}, section.folder)
            for section in sections
        ],
        settings=settings,
        command=" : ".join(shlex.join(section.command) for section in sections),
        timeout=options.timeout,
        check=options.check,
        is_launch_line=sections[0].is_launch_line,
        trace=options.trace is not None,
        second_parent=second_parent,
    )


class _Console:
    """emurun's own messages, between the ranks' output. Each finding is shown once."""

    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal
        self._shown: list[Finding] = []

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self.terminal.end_line()
            print(text, file=sys.stderr, flush=True)

    def show(self, finding: Finding) -> None:
        if finding not in self._shown:
            text = render([finding], prefix="emurun: ", colour=wants_colour(STDERR))
            self.say(f"\n{text}" if self._shown else text)
            self._shown.append(finding)


def _finish_output(terminal: Terminal, outcome: Outcome) -> list[str]:
    """Pass on what a slow reader has yet to take. Returns what went wrong."""
    patience = math.inf
    if outcome.status == TIMED_OUT:
        patience = _PATIENCE_AFTER_TIMEOUT
    elif outcome.status > 128:
        patience = _PATIENCE_AFTER_SIGNAL
    try:
        lost = terminal.finish(patience)
    except OSError as error:
        return [f"cannot write the ranks' output: {error.strerror}"]
    return [f"the last {lost} bytes of the ranks' output were dropped, since nothing read them"] if lost else []


def _write_files(options: argparse.Namespace, plan: JobPlan, outcome: Outcome) -> list[str]:
    """Write the reports and the trace. Returns what went wrong."""
    problems = []
    for path in options.report:
        try:
            write_report(path, outcome.findings, outcome.snapshot, plan.command)
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}")
    if plan.trace:
        try:
            if missing := write_trace(options.trace, outcome):
                problems.append(f"{options.trace} lacks {missing} tasks; is the temporary folder full?")
        except OSError as error:
            problems.append(f"cannot write {options.trace}: {error.strerror}")
    return problems
