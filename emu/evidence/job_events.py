"""The job's notes: rare facts that do not fit a fixed record, as lines of JSON in one file."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from typing import Any

from emu.errors import EmuError
from emu.ipc import files
from emu.job.job import Job

Note = dict[str, Any]


def add_note(job: Job, kind: str, **facts: Any) -> None:
    """Best effort: a full ``/dev/shm`` loses the note, never the caller's own error."""
    line = json.dumps({"note": kind, "at": time.monotonic_ns(), **facts})
    if not job.space.close.alive:  # we have left, and the job's names may be gone
        return
    with contextlib.suppress(EmuError):
        # The first newline cuts this note off from one that a dying writer left unfinished.
        files.write(job.file("notes"), f"\n{line}\n".encode())


class NoteReader:
    def __init__(self, job: Job) -> None:
        self._name = job.file("notes")
        self._offset = 0
        self._notes: dict[str, list[Note]] = {}
        self._lock = threading.Lock()

    def read(self, kind: str) -> list[Note]:
        """All notes of a kind so far, oldest first."""
        with self._lock:
            whole, newline, _ = files.read(self._name, self._offset).rpartition(b"\n")
            self._offset += len(whole + newline)
            for line in filter(None, whole.split(b"\n")):
                with contextlib.suppress(ValueError):
                    note = json.loads(line)
                    self._notes.setdefault(note["note"], []).append(note)
            return list(self._notes.get(kind, ()))
