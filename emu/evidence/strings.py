"""The string table: source lines and names, stored once per rank so that records can refer to them by number."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from emu.errors import EmuError
from emu.evidence import symbols
from emu.ipc import files

PACKAGE_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIMIT = 4 << 20  # bytes per rank; strings past it read as unknown
UNKNOWN = 0
MAX_NAME_BYTES = 200  # of a name that the program gives to an object


class Line(NamedTuple):
    file: str
    number: int  # 0 in a binary without debug information

    def __str__(self) -> str:
        name = os.path.basename(self.file)
        return f"{name}:{self.number}" if self.number else name


class _Origin(threading.local):
    site = ""  # if set, the text of the site that this thread's calls are made for: in compiled code, or deferred


origin = _Origin()


class StringTable:
    """A rank's strings, in a file that only grows. A string's number is its offset there. Any thread may use it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()  # for adding a string; looking one up needs none
        self._end = 1  # no string starts at UNKNOWN
        self._numbers: dict[str, int] = {"": UNKNOWN}
        self._strings: dict[int, str] = {UNKNOWN: ""}
        self._sites: dict[tuple[str, int], int] = {}

    def intern(self, text: str) -> int:
        number = self._numbers.get(text)
        if number is not None:
            return number
        data = text.replace("\0", " ").encode(errors="backslashreplace") + b"\0"
        with self._lock:
            if text in self._numbers:
                return self._numbers[text]
            number = self._end
            if number + len(data) > _LIMIT:
                return UNKNOWN
            try:
                files.write(self._name, data, number)
            except EmuError:  # /dev/shm is full; an allocation will say so
                return UNKNOWN
            self._end += len(data)
            self._strings[number] = text
            self._numbers[text] = number  # last, since this is what other threads see without the lock
        return number

    def intern_json(self, **facts: object) -> int:
        """Facts about a task, for its event in a trace."""
        return self.intern(json.dumps(facts)) if facts else UNKNOWN

    def text(self, number: int) -> str:
        return self._strings[number]

    def line(self, site: int) -> Line | None:
        return parse_line(self.text(site))

    def caller(self, otherwise: int = UNKNOWN) -> int:
        """The innermost line of this thread's stack that is the user's. A stream's own thread may have none."""
        if origin.site:
            return self.intern(origin.site)
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            file = frame.f_code.co_filename
            if not file.startswith(PACKAGE_DIR):
                key = (file, frame.f_lineno)
                site = self._sites.get(key)
                if site is None:
                    if file == threading.__file__:
                        break
                    if file == contextlib.__file__:  # it only passes calls on
                        frame = frame.f_back
                        continue
                    site = self._sites[key] = self.intern(f"{absolute(file)}:{key[1]}")
                return site
            frame = frame.f_back
        return otherwise


class StringTableReader:
    """Any rank's strings, as they stood at the first look."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._data: bytes | None = None

    def text(self, at: int) -> str:
        if at == UNKNOWN:
            return ""
        data = self.loaded()._data or b""
        return data[at : max(at, data.find(b"\0", at))].decode(errors="replace")

    def loaded(self) -> StringTableReader:
        """Take that look now, while the job's names exist."""
        if self._data is None:
            self._data = files.read(self._name)
        return self

    def line(self, at: int) -> Line | None:
        return parse_line(self.text(at), self._code_addresses())

    def _code_addresses(self) -> Iterator[str]:
        yield from (os.fsdecode(text[:-2]) for text in (self._data or b"").split(b"\0") if text.endswith(b":0"))


def parse_line(text: str, other_addresses: Iterable[str] = ()) -> Line | None:
    """A site's text is ``file:line``, or ``binary+0xoffset:0`` in compiled code."""
    file, _, number = text.rpartition(":")
    if number == "0":
        return Line(*symbols.look_up(file, other_addresses)[:2])
    return Line(file, int(number)) if number.isdigit() else None


def absolute(file: str) -> str:
    """A code object's file name, made to mean the same in another process."""
    return file if file.startswith("<") else os.path.abspath(file)


class StringTables(dict[int, StringTableReader]):
    """A job's, by rank. ``file_of`` gives the full name of one of its evidence files."""

    def __init__(self, file_of: Callable[[str], str]) -> None:
        self._file_of = file_of

    def __missing__(self, rank: int) -> StringTableReader:
        return self.setdefault(rank, StringTableReader(self._file_of(f"strings-{rank}")))
