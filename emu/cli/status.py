"""``emu status``: what live jobs are doing."""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

from emu.errors import EmuError
from emu.evidence.snapshot import Actor, RankState
from emu.hang.sites import ended_sites, running_sites
from emu.hang.watchdog import Watchdog
from emu.ipc import namespace
from emu.ipc.names import OutOfDescriptors
from emu.job.job import Job, RankWord
from emu.memory.heap import format_bytes
from emu.notify.pool import NOTIFY_MAX
from emu.report.findings import name_ranks
from emu.report.text import location_of, plain

Json = dict[str, Any]


def show_status(wanted: str | None, *, as_json: bool, watch: bool) -> None:
    jobs = _jobs(wanted)
    if wanted and not jobs:
        raise EmuError(f"no live job has the id, name or pid {wanted!r}; 'emu status' shows them all")
    while True:
        if as_json:
            print(json.dumps({"version": 1, "jobs": jobs}), flush=True)
        else:
            clear = "\x1b[H\x1b[2J" if watch and sys.stdout.isatty() else ""
            text = "\n\n".join("\n".join(map(plain, _lines(job))) for job in jobs) or "no live job"
            print(clear + text, end="\n\n" if watch else "\n", flush=True)
        if not watch or (wanted and not jobs):
            return
        time.sleep(1)
        jobs = _jobs(wanted)


def _jobs(wanted: str | None) -> list[Json]:
    found = []
    for job_id in namespace.jobs():
        try:
            job = Job.observe(job_id)
            pids = filter(None, [job.launcher_pid, *job.column(RankWord.PID), *job.column(RankWord.CHILD_PID)])
            if not job.is_meeting and wanted in (None, f"{job.id:08x}", job.name, *map(str, pids)):
                found.append(_job(job))
        except OutOfDescriptors:
            raise
        except EmuError:
            continue  # the job is dead, or is ending as we look
    return found


def _job(job: Job) -> Json:
    snapshot = Watchdog(job, time.sleep).inspect(may_signal=False)
    return {
        "id": f"{job.id:08x}",
        "name": job.name or None,
        "command": job.command,
        "launcher_pid": job.launcher_pid or None,
        "seconds": round((time.monotonic_ns() - job.started_at) / 1e9, 3),
        "ranks": [_rank(rank) for rank in snapshot.ranks],
    }


def _rank(rank: RankState) -> Json:
    streams = [] if rank.is_gone else [actor for actor in rank.actors if actor.stream is not None]
    return {
        "rank": rank.rank,
        "pid": rank.pid,
        "state": "stopped" if rank.stopped else rank.phase.value,
        "devices": [{"device": device, "bytes": use[0], "notifies": use[1]} for device, use in rank.usage.items()],
        "host": _host_activities(rank),
        "streams": [_stream(actor) for actor in streams],
    }


def _host_activities(rank: RankState) -> list[Json]:
    """Where the rank's own threads are: first those that run, and then those that wait in the emulator."""
    waits = [_activity(actor) for actor in rank.host_waits]
    if rank.is_gone:
        sites = ended_sites(rank)[:1]
    elif rank.stopped or not waits or any(thread.is_free for thread in rank.threads):
        sites = running_sites(rank)
    else:
        sites = []
    return [{"what": site.what, "file": site.file, "line": site.line, "waited": None} for site in sites] + waits


def _stream(actor: Actor) -> Json:
    return {
        "stream": actor.stream,
        "name": actor.name or None,
        "device": actor.device,
        "done": actor.finished,
        "pending": actor.pending,
        **_activity(actor),
    }


def _activity(actor: Actor) -> Json:
    activity: Json = {"what": "is idle", "file": None, "line": None, "waited": None}
    source = None
    if actor.wait:
        activity.update(what=actor.wait.what, waited=round(actor.wait.seconds, 3))
        source = actor.wait.line
    elif actor.current:
        activity.update(what=f"is running {actor.current.what}")
        source = actor.current.line
    if source:
        activity["file"], activity["line"] = source.file, source.number
    return activity


def _lines(job: Json) -> Iterator[str]:
    """A job as text. Of ranks that are doing the same, only the first is shown."""
    name = f" {job['name']!r}" if job["name"] else ""
    size = "1 rank" if len(job["ranks"]) == 1 else f"{len(job['ranks'])} ranks"
    yield f"job {job['id']}{name}: {job['command']}   ({size}, for {job['seconds']:.0f} s)"
    alike: dict[object, list[Json]] = {}
    for rank in job["ranks"]:
        activities = rank["host"] + rank["streams"]
        doing = tuple((re.sub(r"\d+", "", each["what"]), each["file"], each["line"]) for each in activities)
        alike.setdefault(doing, []).append(rank)
    for ranks in alike.values():
        first = ranks[0]
        heading = name_ranks(rank["rank"] for rank in ranks)
        if len(ranks) > 1:
            heading += f"; showing rank {first['rank']}"
        if first["pid"]:
            heading += f", pid {first['pid']}"
        yield ""
        yield heading
        yield from _rank_lines(first)


def _rank_lines(rank: Json) -> Iterator[str]:
    for device in rank["devices"]:
        memory = format_bytes(device["bytes"])
        yield f"  device {device['device']:<3} {memory} of memory, {device['notifies']} of {NOTIFY_MAX} notifies"
    for activity in rank["host"]:
        yield f"  host       {_doing(activity)}"
    for stream in rank["streams"]:
        name = f"{stream['name']!r} " if stream["name"] else ""
        progress = f"[{stream['done']} done, {stream['pending']} to go]"
        yield f"  stream {stream['stream']:<3} {name}{_doing(stream)}   {progress}"


def _doing(activity: Json) -> str:
    waited = "" if activity["waited"] is None else f", for {activity['waited']:.1f} s"
    return f"{activity['what'].splitlines()[0]}{waited}   {location_of(activity['file'], activity['line'])}".rstrip()
