"""Addresses in compiled code. A rank stores only ``binary+0xoffset``; the source line is looked up for a report."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

_CODE_ADDRESS = re.compile(r"(/.*)\+(0x[0-9a-f]+)", re.DOTALL)
_LINE = re.compile(r"(?!\?\?)(.+):([1-9]\d*)(?: \(discriminator \d+\))?")
_ADDR2LINE_TIMEOUT_S = 60


class Symbol(NamedTuple):
    file: str
    line: int
    function: str


# By address. Any thread may add finished entries, without a lock; none iterates over it or removes one.
_known: dict[str, Symbol] = {}


def code_address(binary: str, offset: int) -> str:
    return f"{binary}+{offset:#x}"


def look_up(address: str, others: Iterable[str] = ()) -> Symbol:
    """The source line of an address; without debug information, the address itself and line 0.

    Reading a large binary is slow, so those of ``others`` that are in the same binary are looked up along with it.
    """
    if address not in _known and (wanted := _CODE_ADDRESS.fullmatch(address)):
        binary, offset = wanted.groups()
        offsets = {offset}
        for other in others:
            if other not in _known and (match := _CODE_ADDRESS.fullmatch(other)) and match[1] == binary:
                offsets.add(match[2])
        _known.update(_symbols_at(binary, list(offsets)))
    return _known.get(address) or Symbol(address, 0, "")


def _symbols_at(binary: str, offsets: list[str]) -> dict[str, Symbol]:
    """By address."""
    addresses = [f"{binary}+{offset}" for offset in offsets]
    symbols = {address: Symbol(address, 0, "") for address in addresses}
    answers = _addr2line(binary, offsets)
    for address, function, where in zip(addresses, answers[::2], answers[1::2], strict=False):
        if found := _LINE.fullmatch(where):
            symbols[address] = Symbol(os.path.normpath(found[1]), int(found[2]), function)
    return symbols


def _addr2line(binary: str, offsets: list[str]) -> list[str]:
    """Two lines for each offset: the function, and ``file:line``."""
    import subprocess  # slow to import, and most ranks never get here

    command = ["addr2line", "--functions", "--demangle", "--exe", binary]
    questions = "\n".join(offsets).encode()
    try:
        done = subprocess.run(command, input=questions, capture_output=True, timeout=_ADDR2LINE_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return os.fsdecode(done.stdout).splitlines()
