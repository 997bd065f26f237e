"""Saying when a wait has lasted long, although nothing is proved, and when it has ended. For the rank's agent.

Each rank times its own waits. The first to find one overdue explains the whole job in a job event, for all to see.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import NamedTuple

from emu.core.rank_context import RankContext
from emu.errors import EmuError
from emu.evidence.frames import Line
from emu.evidence.job_events import JobEventReader, StallEvent, add_job_event
from emu.evidence.wait_table import WAITS_FOR_A_STREAM, WaitKind
from emu.hang.handler import publish, turn_to_diagnose
from emu.hang.proof import prove
from emu.hang.stacks import Nap
from emu.hang.suspects import explain_stall
from emu.hang.watchdog import Verdict, Watchdog
from emu.report.findings import Finding
from emu.report.text import render, wants_colour

_LOOK_INTERVAL = 0.2  # seconds
_PATIENCE = 3  # at a line that has stalled and gone on, a wait must last so many times as long to be news


class _Standstill(NamedTuple):
    """A wait, for as long as nothing changes about it."""

    slot: int
    began: int  # on the monotonic clock, in nanoseconds
    site: int
    progress: int


class _Notice(NamedTuple):
    """One that this rank has given, and has yet to take back."""

    wait: _Standstill
    since: float
    lines: list[str]
    at: int


class StallWatch:
    """Owns the time for which each of the rank's waits has stood still, on the rank's running clock."""

    def __init__(self, rank_context: RankContext, nap: Nap) -> None:
        self._rank_context = rank_context
        self._nap = nap
        settings = rank_context.job.settings
        self._limit = math.inf if settings.timeouts_suspended else settings.stall_after
        self._since: dict[_Standstill, float] = {}
        self._last_look = rank_context.clock.now()
        self._notices: list[_Notice] = []
        self._events: JobEventReader | None = None

    @property
    def seconds_until_due(self) -> float:
        now = self._rank_context.clock.now()
        left = (since + self._limit - now for since in self._since.values())
        return min([self._limit / 2, *(seconds for seconds in left if seconds > 0)])

    def look(self) -> None:
        now = self._rank_context.clock.now()
        is_early = now - self._last_look < _LOOK_INTERVAL and self.seconds_until_due > _LOOK_INTERVAL
        if self._limit == math.inf or (is_early and not self._notices):
            return
        self._time_waits(now)
        self.take_notices_back()
        for wait, since in self._since.items():
            if now - since >= self._limit and self._is_news(wait, now - since):
                with contextlib.suppress(EmuError), turn_to_diagnose(self._rank_context.job) as ours:
                    if ours and self._is_news(wait, now - since):
                        self._give_notice(wait, since)
                return

    def _time_waits(self, now: float) -> None:
        earlier, self._since = self._since, {}
        for wait in self._standstills():
            age = (time.monotonic_ns() - wait.began) / 1e9
            self._since[wait] = earlier.get(wait, max(self._last_look, now - age))
        self._last_look = now

    def _standstills(self) -> list[_Standstill]:
        slots = self._rank_context.wait_table.copy().slots
        return [
            _Standstill(
                slot.index_, wait.since, wait.site, slots[wait.index_].done if wait.kind in WAITS_FOR_A_STREAM else 0
            )
            for slot in slots
            if (wait := slot.wait) and wait.kind != WaitKind.HELD
        ]

    def take_notices_back(self) -> None:
        """Those whose waits have ended. A wait that has ended with an error has not moved."""
        for notice in [each for each in self._notices if each.wait not in self._standstills()]:
            self._notices.remove(notice)
            rank_context = self._rank_context
            has_failed = any(verdict.at > notice.at for verdict in self._job_events().verdicts())
            if not has_failed:
                self._tell(StallEvent(0, rank_context.clock.now() - notice.since, notice.lines, []))

    def _is_news(self, wait: _Standstill, seconds: float) -> bool:
        events = self._job_events().stalls()
        explained_since = time.monotonic_ns() - (seconds - self._limit / 2) * 1e9
        if any(event.findings and event.at > explained_since for event in events):
            return False
        line = _key(self._rank_context.strings.line(wait.site)) if events else ""
        return all(seconds > _PATIENCE * each.seconds for each in events if line in each.lines and not each.findings)

    def _give_notice(self, wait: _Standstill, since: float) -> None:
        rank_context = self._rank_context
        job = rank_context.job
        watchdog = Watchdog(job, self._nap, self._job_events())
        snapshot = watchdog.inspect()
        stalled = [waiter for waiter in snapshot.waiting() if waiter.wait.seconds > self._limit / 2]
        if prove(snapshot).stuck or wait not in self._standstills() or not stalled:
            return
        seconds = rank_context.clock.now() - since
        findings = explain_stall(snapshot, [waiter.actor for waiter in stalled], seconds)
        watchdog.add_failed_calls(findings)
        if job.settings.fail_on_stall:
            publish(watchdog, Verdict(findings, [waiter.actor for waiter in stalled], snapshot), proved=True)
            return
        lines = sorted({_key(waiter.wait.line) for waiter in stalled})
        self._notices.append(_Notice(wait, since, lines, time.monotonic_ns()))
        self._tell(StallEvent(0, seconds, lines, [finding.as_warning().to_json() for finding in findings]))

    def _tell(self, event: StallEvent) -> None:
        job = self._rank_context.job
        add_job_event(job, "stall", seconds=event.seconds, lines=event.lines, findings=event.findings)
        if not job.launcher_pid:
            with contextlib.suppress(OSError):  # not through sys.stderr, whose lock a blocked thread may hold
                os.write(2, f"{stall_text(event, 'emu: ', wants_colour(2))}\n".encode(errors="replace"))

    def _job_events(self) -> JobEventReader:
        self._events = self._events or JobEventReader(self._rank_context.job)
        return self._events


def stall_text(event: StallEvent, prefix: str, colour: bool) -> str:
    if not event.findings:
        return f"{prefix}the job moves again, after {event.seconds:.1f} s"
    return render([Finding.from_json(finding) for finding in event.findings], prefix=prefix, colour=colour)


def _key(line: Line | None) -> str:
    return f"{line.file}:{line.number}" if line else ""
