"""The ``emurun`` command."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence

from emu.cli.options import parse, prepare_process
from emu.errors import EmuError
from emu.job.settings import Settings


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except EmuError as error:
        print(f"emurun: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:  # before any rank was started
        return 130


def _run(argv: Sequence[str]) -> int:
    options, sections = parse(argv)
    prepare_process()
    from emu.launch.output import Terminal
    from emu.launch.programs import program_for
    from emu.launch.supervisor import run_job

    settings = Settings.from_environment(
        {**os.environ, **sections[0].environment},
        notify_timeout=options.notify_timeout,
        notify_mode=options.notify_mode,
        device_memory=options.device_memory,
    )
    programs = [program_for(section.count, section.command, section.environment) for section in sections]
    size = sum(section.count for section in sections)
    terminal = Terminal(size, tag=options.tag_output, folder=options.output_filename)
    command = " : ".join(shlex.join(section.command) for section in sections)
    outcome = run_job(programs, settings, terminal, command=command, timeout=options.timeout)
    if outcome.reason:
        terminal.end_line()
        print(f"emurun: {outcome.reason}", file=sys.stderr)
    return outcome.status


if __name__ == "__main__":
    sys.exit(main())
