"""The files of ``--report`` and ``--trace``."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from typing import IO, TextIO

from emu.errors import EmuError
from emu.evidence.snapshot import Snapshot
from emu.evidence.strings import StringTableReader
from emu.evidence.task_log import StreamLabel, TaskLogCopy, TaskRecord, read_spill
from emu.evidence.wait_table import WaitTableCopy
from emu.ipc.names import Uid
from emu.job.job import Job, RankWord
from emu.report.findings import Finding, report_json
from emu.report.trace import Track, trace_events


def check_writable(option: str, path: str) -> None:
    """Fail before the job runs, not after, and without touching an earlier file."""
    folder = os.path.dirname(path) or "."
    if path.endswith(".py"):
        raise EmuError(f"{option} {path}: that would overwrite a program; {option} needs a file name of its own")
    if not os.path.isdir(folder):
        raise EmuError(f"{option} {path}: there is no folder {folder}")
    if not path or os.path.isdir(path):
        raise EmuError(f"{option} {path}: that is a folder")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise EmuError(f"{option} {path}: permission denied")


def _create(path: str) -> TextIO:
    return open(path, "w", encoding="utf-8", errors="backslashreplace")


def write_report(path: str, findings: Sequence[Finding], snapshot: Snapshot, command: str) -> None:
    with _create(path) as file:
        if path.lower().endswith((".html", ".htm")):
            from emu.report.html import render_html

            file.write(render_html(findings, snapshot, command))
        else:
            file.write(json.dumps(report_json(findings), indent=1) + "\n")


def gather_tracks(job: Job, spill: IO[bytes]) -> list[Track]:
    """Every stream's whole log, once the ranks have ended: what was spilled, and what the rings still hold."""
    logs: dict[StreamLabel, dict[int, TaskRecord]] = {}
    pieces = list(read_spill(spill))
    for rank in range(job.size):
        for slot in WaitTableCopy.read(job.file(f"waits-{rank}")).slots:
            if (owner := slot.owner) and owner.stream >= 0:
                label = StreamLabel(rank, owner.stream, owner.device, owner.name)
                entries = TaskLogCopy.read(Uid(job.id, rank, owner.log)).entries()
                pieces.append((label, [entry for entry in entries if entry.position < slot.enqueued]))
    for label, entries in pieces:
        logs.setdefault(label, {}).update((entry.position, entry) for entry in entries)
    strings = [StringTableReader(job.file(f"strings-{rank}")).loaded() for rank in range(job.size)]
    tracks = []
    for (rank, stream, device, name), by_position in sorted(logs.items()):
        ended_at = job.row(rank)[RankWord.ENDED_AT] or time.monotonic_ns()
        records = sorted(by_position.values())
        tracks.append(Track(rank, device, stream, strings[rank].text(name), records, strings[rank], ended_at))
    return tracks


def write_trace(path: str, tracks: Sequence[Track], size: int, origin: int) -> int:
    """Returns how many tasks are missing from the trace."""
    missing = sum(track.missing for track in tracks)
    with _create(path) as file:
        file.write(
            f'{{"displayTimeUnit": "ns", "otherData": {{"version": 1, "missing_tasks": {missing}}}, "traceEvents": ['
        )
        for index, event in enumerate(trace_events(tracks, size, origin)):
            file.write(",\n" if index else "\n")
            file.write(json.dumps(event))
        file.write("\n]}\n")
    return missing
