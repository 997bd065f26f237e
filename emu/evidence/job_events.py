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

JobEvent = dict[str, Any]


def add_job_event(job: Job, kind: str, **facts: Any) -> None:
    """Best effort: a full ``/dev/shm`` loses the note, never the caller's own error."""
    line = json.dumps({"kind": kind, "at": time.monotonic_ns(), **facts})
    if not job.space.close.alive:  # we have left, and the job's names may be gone
        return
    with contextlib.suppress(EmuError):
        # The first newline cuts this note off from one that a dying writer left unfinished.
        files.write(job.file("events"), f"\n{line}\n".encode())


class JobEventReader:
    def __init__(self, job: Job) -> None:
        self._name = job.file("events")
        self._offset = 0
        self._job_events: dict[str, list[JobEvent]] = {}
        self._lock = threading.Lock()

    def read(self, kind: str) -> list[JobEvent]:
        """All notes of a kind so far, oldest first."""
        with self._lock:
            whole, newline, _ = files.read(self._name, self._offset).rpartition(b"\n")
            self._offset += len(whole + newline)
            for line in filter(None, whole.split(b"\n")):
                with contextlib.suppress(ValueError):
                    job_event = json.loads(line)
                    self._job_events.setdefault(job_event["kind"], []).append(job_event)
            return list(self._job_events.get(kind, ()))
