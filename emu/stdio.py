"""A rank's standard streams. They are unbuffered, so that a rank that is ended has lost no output."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from typing import Any


class _WholeWrites(io.FileIO):
    """A signal can cut a write to a pipe short, and a text stream on a plain ``FileIO`` would drop the rest."""

    def write(self, data: Any, /) -> int:
        size = memoryview(data).nbytes
        rest = memoryview(data).cast("B") if size else b""
        while rest:
            rest = rest[super().write(rest) or 0 :]
        return size


def reopen(fd: int) -> None:
    """Have Python's stream for descriptor 0, 1 or 2 start afresh. It stays the same object, since loggers hold it."""
    name = ("stdin", "stdout", "stderr")[fd]
    stream = getattr(sys, f"__{name}__")
    if stream is None or stream.closed:
        stream = io.TextIOWrapper(io.BytesIO())
        setattr(sys, f"__{name}__", stream)
    raw = io.FileIO(fd, "w" if fd else "r", closefd=False)
    buffer: Any
    if not fd:
        buffer = io.BufferedReader(raw)
    elif raw.isatty():  # as in plain Python, so that a debugger's "step" does not lead into this module
        buffer = io.BufferedWriter(raw)
    else:
        buffer = raw = _WholeWrites(fd, "w", closefd=False)
    raw.name = f"<{name}>"
    is_line_buffered = isinstance(buffer, io.BufferedWriter)
    stream.__init__(buffer, stream.encoding, stream.errors, "\n", is_line_buffered, write_through=True)
    stream.mode = raw.mode[0]


def write_whole_lines() -> None:
    """For a process that may share its pipe with others, where the pieces of one ``print`` would interleave."""
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError):  # the program has closed or detached it
            if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, _WholeWrites):
                stream.reconfigure(line_buffering=True, write_through=False)


def stop_buffering() -> None:
    """For a rank that has an interpreter of its own."""
    for fd, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
        try:
            if stream is not None and stream.fileno() == fd:
                stream.flush()
                reopen(fd)
        except (OSError, ValueError):  # the program has closed or detached it
            continue
    if str(os.getppid()) not in os.environ["EMU_LAUNCHED_JOB"].split()[1:2]:  # the launcher's pid
        write_whole_lines()


os.register_at_fork(after_in_child=write_whole_lines)
