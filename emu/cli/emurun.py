"""The ``emurun`` command."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence

from emu.cli.options import parse, prepare_process
from emu.errors import EmuError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except EmuError as error:
        print(f"emurun: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:  # before any rank was started
        return 130


def _run(argv: Sequence[str]) -> int:
    prepare_process()
    options, sections = parse(argv)
    gc.disable()  # imports make no garbage, and looking for garbage takes a tenth of their time
    from emu.cli.job import run_command

    gc.freeze()
    gc.enable()
    return run_command(options, sections)


if __name__ == "__main__":
    sys.exit(main())
