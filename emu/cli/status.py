"""``emu status``: what live jobs are doing."""

from __future__ import annotations

import contextlib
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
from emu.job.job import Job
from emu.memory.heap import format_bytes
from emu.notify.pool import NOTIFY_MAX
from emu.report.findings import name_ranks
from emu.report.text import location_of, plain

Json = dict[str, Any]


def show_status(wanted: str | None, *, as_json: bool, watch: bool) -> None:
    jobs = _jobs(wanted)
    if wanted and not jobs:
        raise EmuError(f"no live job has the id, name or launcher pid {wanted!r}; 'emu status' shows them all")
    while True:
        if as_json:
            print(json.dumps({"version": 1, "jobs": jobs}), flush=True)
        else:
            clear = "\x1b[H\x1b[2J" if watch and sys.stdout.isatty() else ""
            text = "\n\n".join("\n".join(map(plain, _lines(job))) for job in jobs) or "no live job"
            print(clear + text + "\n" * watch, flush=True)
        if not watch or (wanted and not jobs):
            return
        time.sleep(1)
        jobs = _jobs(wanted)


def _jobs(wanted: str | None) -> list[Json]:
    found = []
    for number in namespace.jobs():
        with contextlib.suppress(EmuError):  # dead, or ending as we look
            job = Job.observe(number)
            if wanted in (None, f"{job.id:08x}", job.name, str(job.launcher_pid or "")):
                found.append(_job(job))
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
    waits = [_activity(actor) for actor in rank.host_waits]
    runs = rank.stopped or not waits or any(thread.is_free for thread in rank.threads)
    sites = ended_sites(rank)[:1] if rank.is_gone else running_sites(rank) if runs else []
    return {
        "rank": rank.rank,
        "pid": rank.pid,
        "state": "stopped" if rank.stopped else rank.phase.value,
        "devices": [{"device": device, "bytes": use[0], "notifies": use[1]} for device, use in rank.usage.items()],
        "host": [{"what": site.what, "file": site.file, "line": site.line, "waited": None} for site in sites] + waits,
        "streams": [
            {"stream": actor.stream, "name": actor.name or None, "device": actor.device, "done": actor.finished,
             "pending": actor.pending, **_activity(actor)}
            for actor in rank.actors
            if actor.stream is not None and not rank.is_gone
        ],
    }  # fmt: skip


def _activity(actor: Actor) -> Json:
    wait, task = actor.wait, actor.current
    what = wait.what if wait else f"is running {task.what}" if task else "is idle"
    file, line = (wait.line if wait else task.line if task else None) or (None, None)
    return {"what": what, "file": file, "line": line, "waited": round(wait.seconds, 3) if wait else None}


def _lines(job: Json) -> Iterator[str]:
    name, size = f" {job['name']!r}" if job["name"] else "", len(job["ranks"])
    yield f"job {job['id']}{name}: {job['command']}   ({size} rank{'s' * (size != 1)}, for {job['seconds']:.0f} s)"
    alike: dict[object, list[Json]] = {}
    for rank in job["ranks"]:
        doing = [
            (re.sub(r"\d+", "", each["what"]), each["file"], each["line"]) for each in rank["host"] + rank["streams"]
        ]
        alike.setdefault(tuple(doing), []).append(rank)
    for first, *others in alike.values():
        shown = f"; showing rank {first['rank']}" if others else ""
        yield ""
        yield f"{name_ranks(rank['rank'] for rank in (first, *others))}{shown}" + (
            f", pid {first['pid']}" if first["pid"] else ""
        )
        for device in first["devices"]:
            memory = format_bytes(device["bytes"])
            yield f"  device {device['device']:<3} {memory} of memory, {device['notifies']} of {NOTIFY_MAX} notifies"
        for each in first["host"]:
            yield f"  host       {_doing(each)}"
        for each in first["streams"]:
            name = f"{each['name']!r} " if each["name"] else ""
            yield f"  stream {each['stream']:<3} {name}{_doing(each)}   [{each['done']} done, {each['pending']} to go]"


def _doing(activity: Json) -> str:
    waited = "" if activity["waited"] is None else f", for {activity['waited']:.1f} s"
    return f"{activity['what'].splitlines()[0]}{waited}   {location_of(activity['file'], activity['line'])}".rstrip()
