"""The vendor's log: with ``ASCEND_GLOBAL_LOG_LEVEL`` at debug or info, each call is printed with its result."""

import sys
from collections.abc import Sequence

from emu.acl.declarations import Parameter, VendorCall, format_of
from emu.ipc.libc import getenv
from emu.report.text import plain
from emu.runtime import api

_MAX_VALUE_CHARACTERS = 80


def shows_calls() -> bool:
    """Many scripts set the level but keep the log off the screen."""
    return getenv("ASCEND_GLOBAL_LOG_LEVEL") in ("0", "1") and getenv("ASCEND_SLOG_PRINT_TO_STDOUT") != "0"


def shows_errors() -> bool:
    return getenv("ASCEND_SLOG_PRINT_TO_STDOUT") == "1"


def succeeded(call: VendorCall, arguments: Sequence[object], result: object) -> None:
    if not shows_calls():
        return
    if not call.has_status:
        outcome = "" if call.result == "void" else f" {result!r:.{_MAX_VALUE_CHARACTERS}}"
    elif call.outputs:
        values = result if len(call.outputs) > 1 and isinstance(result, tuple) else [result]
        outcome = f" 0: {_listed(call.outputs, values)}"
    else:
        outcome = " 0"
    print_at_site(f"{describe(call, arguments)} returned{outcome}")


def describe(call: VendorCall, arguments: Sequence[object]) -> str:
    return f"{call.name}({_listed(call.inputs, arguments)})"


def print_at_site(text: str) -> None:
    """After the rank and the program's line, if the process has joined its job."""
    where = ""
    if rank := api.joined():
        strings = rank.rank_context.strings
        where = f"rank {rank.rank_context.rank}, {strings.line(strings.caller())}: "
    print_lines(f"emu: {where}{text}")


def print_lines(text: str) -> None:
    sys.stderr.write("".join(f"{plain(line)}\n" for line in text.splitlines()))
    sys.stderr.flush()


def _listed(parameters: Sequence[Parameter], values: Sequence[object]) -> str:
    return ", ".join(f"{each.name}={_shown(each, value)}" for each, value in zip(parameters, values, strict=False))


def _shown(parameter: Parameter, value: object) -> str:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if callable(value):
        return "<function>"
    if not isinstance(value, int):
        return f"{value!r:.{_MAX_VALUE_CHARACTERS}}"
    is_handle = format_of(parameter.target) == "Q" and parameter.target not in ("size_t", "uint64_t")
    return hex(value) if is_handle or parameter.target == "void" else str(int(value))
