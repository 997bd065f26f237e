"""What a finding says about one actor or one rank."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from emu.evidence.snapshot import Actor, Frame, Phase, RankState, TaskInfo, ThreadInfo
from emu.evidence.strings import Line
from emu.hang.graph import WaitGraph
from emu.report.findings import Site

_LIBRARIES = (os.path.dirname(os.__file__) + os.sep, "<frozen")
_INSTALLED = re.compile("(site|dist)-packages")
_TASKS_SHOWN = 3


def site_of(rank: RankState, line: Line | None, what: str, actor: Actor | None = None) -> Site:
    device = actor.device if actor and actor.device is not None else next(iter(rank.usage), None)
    file, number = line or (None, None)
    stream = actor.stream if actor else None
    if actor and actor.block:
        stream, what = actor.block[0], f"block {actor.block[1]} {what}"
    return Site(rank.rank, rank.pid, device, stream, None, file, number, what)


def users_line(stack: Sequence[Frame]) -> Line | None:
    """The innermost line that is not a library's."""
    own = [frame for frame in stack if not frame.file.startswith(_LIBRARIES) and not _INSTALLED.search(frame.file)]
    return Line(*(own or stack)[-1][:2]) if stack else None


def at(line: Line | None) -> str:
    return f" at {line}" if line else ""


def wait_site(graph: WaitGraph, actor: Actor, role: str) -> Site:
    wait = actor.wait
    assert wait
    site = site_of(graph.snapshot.ranks[actor.rank], wait.line, wait.what, actor)
    site.role, site.comm = role, wait.comm
    site.details = [*wait.facts]
    if actor.name and not actor.block:
        site.details.insert(0, f"the stream is named {actor.name!r}")
    for other, task in graph.queued_for(wait)[:2]:
        where = "behind it" if other is actor else f"on rank {other.rank}, {other.label}"
        site.details.append(f"what would release it is queued {where}{at(task.line)}")
    queued = [task for task in actor.tasks if task.state == "queued"][:_TASKS_SHOWN]
    if queued:
        more = actor.pending - 1 - len(queued)
        site.details.append(
            "queued behind it: " + ", ".join(map(_brief, queued)) + (f", and {more} more" if more else "")
        )
    return site


def _brief(task: TaskInfo) -> str:
    return f"{task.what} ({task.line})" if task.line else task.what


def ended_sites(rank: RankState, last_line: Line | None = None) -> list[Site]:
    """How a rank ended. ``last_line`` is where it last did what others are waiting for."""
    if failure := rank.failure:
        site = site_of(rank, users_line(failure.stack), failure.what)
        site.stack = failure.stack
        if not failure.task:
            last = failure.last_error
            return [site, site_of(rank, last.line, last.what)] if last else [site]
        task = site_of(rank, failure.task[2], "has the task that failed" if site.line else failure.what)
        task.device, task.stream = failure.task[:2]
        return [site, task] if site.line else [task]
    tasks = sum(actor.finished for actor in rank.actors)
    how = "exited" if rank.phase == Phase.EXITED else "was killed, crashed or called _exit()"
    site = site_of(rank, last_line, how + ("; it last signalled here:" if last_line else ""))
    site.details = [f"it ended {rank.ended_ago:.2f} s ago" if rank.ended_ago else "it has ended"]
    site.details[0] += f", after {tasks} task{'s' * (tasks != 1)}" if rank.actors else ""
    return [site]


def running_sites(rank: RankState) -> list[Site]:
    """Where a rank that holds others up is now."""
    if rank.stopped:
        waits = [actor.wait.line for actor in rank.host_waits if actor.wait]
        return [site_of(rank, waits[0] if waits else None, "is stopped, by SIGSTOP or a debugger")]
    if rank.phase == Phase.STARTING:
        return [site_of(rank, None, "has not called the emulator yet")]
    sites = [_thread_site(rank, thread) for thread in rank.threads if thread.is_free]
    sites += [
        site_of(rank, actor.wait.line, f"{actor.wait.what}, and goes on after {actor.wait.timeout:g} s")
        for actor in rank.host_waits
        if actor.wait and actor.wait.may_expire
    ]
    return sites or [site_of(rank, None, "is running" if rank.answers else "does not answer: C code holds its GIL")]


def _thread_site(rank: RankState, thread: ThreadInfo) -> Site:
    if not rank.answers:
        what = "is in C code that holds the GIL"
    elif thread.blocked_in:
        what = f"is blocked outside the emulator ({thread.blocked_in})"
    else:
        what = "is running"
    what += "; its last call was:" * thread.is_native
    site = site_of(rank, users_line(thread.stack), what if thread.is_main else f"thread {thread.name!r} {what}")
    site.stack = thread.stack
    return site


def task_site(rank: RankState, actor: Actor) -> Site:
    """A stream that is busy."""
    task = actor.current
    site = site_of(rank, task.line if task else None, f"is running {task.what if task else 'its tasks'}", actor)
    site.stack = next((thread.stack for thread in rank.threads if thread.ident == actor.thread), [])
    return site
