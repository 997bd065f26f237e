"""Ranks' output, passed on a whole line at a time."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import re
import select
from collections.abc import Callable
from typing import Protocol

from emu.errors import EmuError

STDOUT = 1
STDERR = 2
COMMAND = -1  # in place of a rank, for what another launcher or a script writes
STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
MAX_LINE_BYTES = 16 << 20  # a longer line is passed on in pieces


class Output(Protocol):
    """Where the launcher sends what its ranks write."""

    is_in_a_hurry: Callable[[], bool]  # set by the launcher: whether a write that blocks must be put off
    shares_stderr: bool  # whether the ranks could just as well write straight to the launcher's stderr
    can_merge: bool  # whether a rank's stderr may come as part of its stdout
    must_merge: bool

    def write(self, rank: int, fd: int, data: bytes) -> None:
        """Take what a rank wrote to ``STDOUT`` or ``STDERR``. Empty ``data`` says that the rank has closed it."""

    def idle(self) -> None:
        """No rank has written for a moment."""

    def destination(self, fd: int) -> int | None:
        """The launcher's descriptor for what is written to ``fd`` after the job has ended; None to drop that."""


class Terminal:
    """The launcher's own stdout and stderr, and optionally a folder with a copy per rank.

    It owns the ranks' unfinished lines. Only the launcher's one thread uses it.
    """

    def __init__(self, size: int, *, tag: bool = False, merge: bool = False, folder: str | None = None) -> None:
        self.is_in_a_hurry: Callable[[], bool] = lambda: False
        self._backlog: collections.deque[tuple[int, memoryview]] = collections.deque()  # each with its descriptor
        self._tag = tag
        self._folder = folder
        self._copied: set[int] = set()  # the ranks that have files there
        self._unfinished: dict[tuple[int, int], bytearray] = {}  # by rank and descriptor
        self._open_line: dict[int, tuple[int, int]] = {}  # by destination: the writer of its half-written line
        is_one_file = os.path.sameopenfile(STDOUT, STDERR)
        self._destination = {STDOUT: STDOUT, STDERR: STDOUT if is_one_file else STDERR}
        self.shares_stderr = not tag and folder is None
        self.can_merge = is_one_file and self.shares_stderr
        self.must_merge = merge
        if folder is not None:
            try:
                _remove_copies(folder, from_rank=size)
                for rank in range(size):
                    self._begin_copies(rank)
            except OSError as error:
                raise EmuError(f"--output-filename: cannot write {error.filename}: {error.strerror}") from None

    def _begin_copies(self, rank: int) -> None:
        if rank not in self._copied:
            self._copied.add(rank)
            os.makedirs(f"{self._folder}/rank.{rank}", exist_ok=True)
            for name in STREAM_NAMES.values():
                open(f"{self._folder}/rank.{rank}/{name}", "wb").close()

    def write(self, rank: int, fd: int, data: bytes) -> None:
        if self._folder is not None and rank != COMMAND:
            self._begin_copies(rank)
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

    def destination(self, fd: int) -> int:
        return fd

    def finish(self, patience: float) -> int:
        """Write what was put off, until the reader has taken nothing for that long. Returns how many bytes are lost."""
        while self._backlog and self._write_some(patience):
            pass
        lost = sum(len(data) for _, data in self._backlog)
        self._backlog.clear()
        return lost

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
        if self._tag and rank != COMMAND:
            tag = f"[1,{rank}]<{STREAM_NAMES[fd]}>: ".encode()
            text = text[:-1].replace(b"\n", b"\n" + tag) + text[-1:]
            if not continues_line:
                text = tag + text
        if interrupted and not continues_line:
            text = b"\n" + text
        self._write_all(fd, text)

    def _write_all(self, fd: int, data: bytes) -> None:
        """A stalled reader must not disable Ctrl-C or the timeout."""
        self._backlog.append((fd, memoryview(data)))
        while self._backlog:
            # Even in a hurry we wait a little, or a rank that floods us would fill our memory.
            if not self._write_some(0.01) and self.is_in_a_hurry():
                return

    def _write_some(self, timeout: float) -> bool:
        """Write a piece that cannot block. False if the reader has made no room within ``timeout`` seconds."""
        fd, data = self._backlog[0]
        if not select.select([], [fd], [], None if timeout == math.inf else timeout)[1]:
            return False
        try:
            data = data[os.write(fd, data[: select.PIPE_BUF]) :]
        except BlockingIOError:
            return True
        except OSError:
            self._backlog.clear()
            raise
        if data:
            self._backlog[0] = (fd, data)
        else:
            self._backlog.popleft()
        return True


def _remove_copies(folder: str, from_rank: int) -> None:
    """Those of an earlier, larger job. Files that are not ours stay."""
    for entry in os.listdir(folder) if os.path.isdir(folder) else ():
        if (match := re.fullmatch(r"rank\.([0-9]+)", entry)) and int(match[1]) >= from_rank:
            for name in STREAM_NAMES.values():
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    os.unlink(f"{folder}/{entry}/{name}")
            with contextlib.suppress(OSError):
                os.rmdir(f"{folder}/{entry}")
