"""Places in compiled code. A rank notes only ``binary+0xoffset``; the source line is looked up for a report."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

_CODE_ADDRESS = re.compile(r"(/.*)\+(0x[0-9a-f]+)", re.DOTALL)
_LINE = re.compile(r"(?!\?\?)(.+):([1-9]\d*)(?: \(discriminator \d+\))?")
_PATIENCE = 60


class Symbol(NamedTuple):
    file: str
    line: int
    function: str


_known: dict[str, Symbol] = {}


def code_address(binary: str, offset: int) -> str:
    return f"{binary}+{offset:#x}"


def look_up(address: str, others: Iterable[str] = ()) -> Symbol:
    """Its source line; without debug information, the place itself and line 0.

    Reading a large binary is slow, so those of ``others`` that are in the same one are looked up along with it.
    """
    if address not in _known and (match := _CODE_ADDRESS.fullmatch(address)):
        matches = filter(None, map(_CODE_ADDRESS.fullmatch, {address, *others} - _known.keys()))
        offsets = [each[2] for each in matches if each[1] == match[1]]
        symbols = {f"{match[1]}+{offset}": Symbol(f"{match[1]}+{offset}", 0, "") for offset in offsets}
        answers = _addr2line(match[1], offsets)
        for offset, function, where in zip(offsets, answers[::2], answers[1::2], strict=False):
            if found := _LINE.fullmatch(where):
                symbols[f"{match[1]}+{offset}"] = Symbol(os.path.normpath(found[1]), int(found[2]), function)
        _known.update(symbols)  # only now, since another thread may want the same place
    return _known.get(address) or Symbol(address, 0, "")


def _addr2line(binary: str, offsets: list[str]) -> list[str]:
    """Two lines for each offset: the function, and ``file:line``."""
    import subprocess  # not in every rank

    command = ["addr2line", "--functions", "--demangle", "--exe", binary]
    try:
        done = subprocess.run(command, input="\n".join(offsets).encode(), capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return os.fsdecode(done.stdout).splitlines()
