"""Task logs as Chrome trace events."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from emu.evidence.strings import StringTableReader
from emu.evidence.task_log import TaskRecord
from emu.job.task_types import TaskType

ChromeEvent = dict[str, Any]

_SIGNALS = {TaskType.NOTIFY_RECORD, TaskType.RECORD, TaskType.MULTIDEV_RECORD}
_WAITS = {TaskType.NOTIFY_WAIT, TaskType.WAIT}
_CATEGORIES = {kind.value: kind.name.lower() for kind in TaskType}


@dataclass
class Track:
    """All that one stream logged."""

    rank: int
    device: int
    stream: int
    name: str
    entries: list[TaskRecord]
    strings: StringTableReader
    ended_at: int  # when its process did

    @property
    def missing(self) -> int:
        return self.entries[-1].position + 1 - len(self.entries) if self.entries else 0


def trace_events(tracks: Sequence[Track], size: int, origin: int) -> Iterator[ChromeEvent]:
    """Times are in microseconds from ``origin``. A thread id is unique in the job, and never 0, as Perfetto needs."""
    for rank in range(size):
        yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        yield {"ph": "M", "name": "process_sort_index", "pid": rank, "args": {"sort_index": rank}}
    signals: dict[tuple[int, int], list[ChromeEvent]] = {}
    waits: list[tuple[tuple[int, int], ChromeEvent]] = []
    for tid, track in enumerate(tracks, size + 1):
        thread = {"pid": track.rank, "tid": tid}
        label = f"stream {track.stream}" + (f" {track.name!r}" if track.name else "") + f" (device {track.device})"
        yield {"ph": "M", "name": "thread_name", **thread, "args": {"name": label}}
        free_at = origin
        for entry in track.entries:
            start = max(entry.started_at or entry.enqueued_at, free_at)
            free_at = max(entry.finished_at or track.ended_at, start + 5)
            yield {
                "ph": "X",
                **thread,
                "ts": (start - origin) / 1e3,
                "dur": (free_at - start) / 1e3,
                **_about(track, entry),
            }
            if not entry.finished_at:
                break  # the tasks behind it never started
            if entry.ordinal and entry.type in _SIGNALS:
                signals.setdefault((entry.ident, entry.ordinal), []).append(
                    {**thread, "ts": (start + 1 - origin) / 1e3}
                )
            elif entry.ordinal and entry.type in _WAITS:
                waits.append(((entry.ident, entry.ordinal), {**thread, "ts": (free_at - 3 - origin) / 1e3}))
    pairs = ((signal, wait) for key, wait in waits for signal in signals.get(key, ()))
    for number, (signal, wait) in enumerate(pairs, 1):
        arrow = {"name": "releases", "cat": "signal", "id": number}
        yield {"ph": "s", **arrow, **signal}
        # Perfetto points an arrow at whichever slice starts later, so it must end in one at the end of the wait.
        marker = {**wait, "name": "released", "cat": "signal"}
        yield {"ph": "B", **marker}
        yield {"ph": "f", "bp": "e", **arrow, **wait}
        yield {"ph": "E", **marker, "ts": wait["ts"] + 0.001}


def _about(track: Track, entry: TaskRecord) -> ChromeEvent:
    category, name, line = _CATEGORIES[entry.type], track.strings.text(entry.name), track.strings.line(entry.site)
    arguments: ChromeEvent = {"task": entry.task_id, "stream": track.stream, "device": track.device}
    if line:
        arguments["file"], arguments["line"] = line
    for trace_args in filter(None, map(track.strings.text, (entry.trace_args, entry.qos))):
        arguments |= json.loads(trace_args)
    if entry.nbytes:
        arguments["bytes"] = entry.nbytes
    if entry.code:
        arguments["error"] = entry.code
    if not entry.finished_at:
        arguments["unfinished"] = True
    return {"cat": category, "name": f"{category} {name}".rstrip(), "args": arguments}
