"""Asking binutils what a binary's debug information says."""

import functools
import os
import re
from collections.abc import Iterator, Sequence

_ADDR2LINE_TIMEOUT_S = 60
_READELF_TIMEOUT_S = 5
_ENTRY = re.compile(r"^  \d+\t(?:\(\w+\)\t)?(\d+)?.*\): (.*)$", re.MULTILINE)  # of a DWARF 5 table: folder, name
_ROWS_OF_FIRST_FILE = re.compile(r"(?s).*?(Set File Name.*?(Special opcode[^\n]*|Copy)|\Z)")


def addr2line(binary: str, offsets: Sequence[str]) -> str:
    """For each offset: itself, and then the function and ``file:line`` of each frame, innermost first."""
    command = ["addr2line", "--addresses", "--inlines", "--functions", "--demangle", "--exe", binary]
    return _output_of(command, "\n".join(offsets), _ADDR2LINE_TIMEOUT_S)


def corrected_file(binary: str, offset: int) -> str | None:
    """Each run of a DWARF 5 line table starts in file 1, often a header. Some versions of addr2line take file 0."""
    return next((file for span, file in _spans_of_first_files(binary) if offset in span), None)


@functools.cache
def _spans_of_first_files(binary: str) -> list[tuple[range, str]]:
    dump = _output_of(["readelf", "--wide", "--debug-dump=rawline", binary], "", _READELF_TIMEOUT_S)
    return [span for unit in dump.split("The Directory Table")[1:] for span in _spans_in(unit)]


def _spans_in(unit: str) -> Iterator[tuple[range, str]]:
    tables, _, statements = unit.partition("Line Number Statements:")
    folder_table, _, file_table = tables.partition("The File Name Table")
    folders = [name for _, name in _ENTRY.findall(folder_table)]
    files = _ENTRY.findall(file_table)
    if len(files) < 2 or files[0] == files[1] or not files[1][0] or int(files[1][0]) >= len(folders):
        return
    path = os.path.normpath(os.path.join(folders[0], folders[int(files[1][0])], files[1][1]))
    for run in statements.split("End of Sequence"):
        rows = _ROWS_OF_FIRST_FILE.match(run)
        if rows and (addresses := re.findall(r" to (0x[0-9a-f]+)", rows[0])):
            yield range(int(addresses[0], 16), int(addresses[-1], 16)), path


def _output_of(command: list[str], text: str, timeout: float) -> str:
    """Nothing, if the tool is missing or takes too long."""
    import subprocess  # slow to import, and most ranks never get here

    environment = {**os.environ, "LC_ALL": "C"}
    try:
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=timeout, env=environment)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)
