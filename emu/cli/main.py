"""The ``emu`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import emu
from emu.errors import EmuError
from emu.ipc import namespace


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="emu", description="Look after emulator jobs. emurun starts them.")
    parser.add_argument("--version", action="version", version=f"emu {emu.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("clean", help="remove what dead jobs left in /dev/shm").set_defaults(run=_clean)
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except EmuError as error:
        print(f"emu: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _clean(options: argparse.Namespace) -> None:
    removed = namespace.sweep()
    for job, count in removed.items():
        print(f"removed {count} name{'s' * (count != 1)} of dead job {job:08x}")
    if not removed:
        print("nothing to remove")


if __name__ == "__main__":
    sys.exit(main())
