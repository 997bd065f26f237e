"""Ranks' output, passed on a whole line at a time."""

from __future__ import annotations

import contextlib
import os
import select
from collections.abc import Callable
from typing import Protocol

from emu.errors import EmuError

STDOUT = 1
STDERR = 2
STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
MAX_LINE_BYTES = 16 << 20  # a longer line is passed on in pieces


class Output(Protocol):
    """Where the launcher sends what its ranks write."""

    gives_up: Callable[[], bool]  # set by the launcher: whether a write that blocks must be dropped now

    def write(self, rank: int, fd: int, data: bytes) -> None:
        """Take what a rank wrote to ``STDOUT`` or ``STDERR``. Empty ``data`` says that the rank has closed it."""

    def idle(self) -> None:
        """No rank has written for a moment."""


class Terminal:
    """The launcher's own stdout and stderr, and optionally a folder with a copy per rank.

    It owns the ranks' unfinished lines. Only the launcher's one thread uses it.
    """

    def __init__(self, size: int, *, tag: bool = False, folder: str | None = None) -> None:
        self.gives_up: Callable[[], bool] = lambda: False
        self._patience = 0.5  # seconds to wait for a slow reader, once the launcher wants to end
        self._tag = tag
        self._folder = folder
        self._unfinished: dict[tuple[int, int], bytearray] = {}  # by rank and descriptor
        self._open_line: dict[int, tuple[int, int]] = {}  # by destination: the writer of its half-written line
        is_one_file = os.path.sameopenfile(STDOUT, STDERR)
        self._destination = {STDOUT: STDOUT, STDERR: STDOUT if is_one_file else STDERR}
        if folder is not None:
            try:
                for rank in range(size):
                    os.makedirs(f"{folder}/rank.{rank}", exist_ok=True)
                    for name in STREAM_NAMES.values():
                        open(f"{folder}/rank.{rank}/{name}", "wb").close()
            except OSError as error:
                raise EmuError(f"--output-filename: cannot write {error.filename}: {error.strerror}") from None

    def write(self, rank: int, fd: int, data: bytes) -> None:
        if self._folder is not None:
            with open(f"{self._folder}/rank.{rank}/{STREAM_NAMES[fd]}", "ab") as copy:
                copy.write(data)
        held = self._unfinished.setdefault((rank, fd), bytearray())
        held += data
        if not data or len(held) > MAX_LINE_BYTES:
            self._pass_on(rank, fd, len(held))
        elif b"\n" in data:
            self._pass_on(rank, fd, held.rindex(b"\n") + 1)

    def idle(self) -> None:
        """Show prompts and progress bars to a person. In a file, only whole lines will do."""
        for (rank, fd), held in self._unfinished.items():
            if held and os.isatty(fd):
                self._pass_on(rank, fd, len(held))

    def end_line(self) -> None:
        """End a half-written line, to make way for the launcher's own message."""
        if self._open_line.pop(self._destination[STDERR], None):
            self._write_all(STDERR, b"\n")

    def _pass_on(self, rank: int, fd: int, length: int) -> None:
        """Write the first ``length`` bytes that are held for a rank's descriptor."""
        if not length:
            return
        held = self._unfinished[rank, fd]
        text = bytes(held[:length])
        del held[:length]
        interrupted = self._open_line.pop(self._destination[fd], None)
        continues_line = interrupted == (rank, fd)
        if not text.endswith(b"\n"):
            self._open_line[self._destination[fd]] = (rank, fd)
        if self._tag:
            tag = f"[1,{rank}]<{STREAM_NAMES[fd]}>: ".encode()
            text = text[:-1].replace(b"\n", b"\n" + tag) + text[-1:]
            if not continues_line:
                text = tag + text
        if interrupted and not continues_line:
            text = b"\n" + text
        self._write_all(fd, text)

    def _write_all(self, fd: int, data: bytes) -> None:
        """Write in pieces that cannot block, so that a stalled reader does not disable Ctrl-C or the timeout."""
        rest = memoryview(data)
        while rest:
            if select.select([], [fd], [], 0 if self.gives_up() else 0.1)[1]:
                with contextlib.suppress(BlockingIOError):
                    rest = rest[os.write(fd, rest[: select.PIPE_BUF]) :]
            elif self.gives_up() and not select.select([], [fd], [], self._patience)[1]:
                self._patience = 0
                return
