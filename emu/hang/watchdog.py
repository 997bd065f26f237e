"""Watching a job for hangs and failures: by its launcher, or else by its ranks."""

from __future__ import annotations

import collections
import math
import time
from typing import NamedTuple

from emu.evidence.job_events import JobEvent
from emu.evidence.snapshot import Actor, Phase, Snapshot
from emu.evidence.strings import StringTableReader
from emu.evidence.wait_table import WaitKind
from emu.hang.blame import STALLED_AFTER, explain_failures, explain_running, explain_stuck
from emu.hang.conclusion import Collision, Timeout, conclude, unfired_faults
from emu.hang.describe import resource_of
from emu.hang.proof import prove
from emu.hang.reader import JobReader, RankSample
from emu.hang.stacks import Nap, add_stacks, ask_for_stacks, wake_agent
from emu.job.faults import Fault
from emu.job.job import Job, Row
from emu.notify.pool import HOST
from emu.report.findings import Finding, Site

_SETTLED_NS = 20_000_000  # younger waits are most likely about to end, and not worth a snapshot
_GRACE = 0.3  # for running ranks to block, so that the report is whole
_STATUS_GRACE = 0.6  # for a rank that has left to exit, since its status may show that it failed


class Verdict(NamedTuple):
    findings: list[Finding]
    stuck: list[Actor]  # the waits that it ends
    snapshot: Snapshot


class Watchdog:
    """``nap`` sleeps, doing meanwhile whatever the calling thread must not neglect."""

    def __init__(self, job: Job, nap: Nap) -> None:
        self.job = job
        self.reader = JobReader(job)
        self.interval = 0.1  # until the next ``check``
        self._nap = nap
        self._seen: object = None

    def check(self) -> Verdict | None:
        """Look once. If the job cannot go on, let it settle and say why."""
        started = time.thread_time()
        samples = self.reader.sample()
        self.interval = min(max(0.1, 100 * (time.thread_time() - started)), 0.3 + self.job.size / 1000)
        if not any(sample.phase == Phase.FAILED for sample in samples):
            settled = time.monotonic_ns() - _SETTLED_NS
            waits = [
                [slot.turn for slot in wait_table.slots if slot.wait and slot.wait.since < settled]
                for _, wait_table in samples
            ]
            if not any(waits):
                return None
            samples = self._take_census(samples, settled)
            seen = (
                waits,
                [(phase, wait_table.free_threads, wait_table.looks_blocked(math.inf)) for phase, wait_table in samples],
            )
            if seen == self._seen:
                return None
            snapshot = self.reader.snapshot()
            steady = all(rank.steady for rank in snapshot.ranks)
            # A flag's waiter can be woken for nothing, and go back to sleep with no change on the board.
            self._seen = seen if steady and not any(wait.signalled for _, wait in snapshot.waiting()) else None
            if not prove(snapshot)[0]:
                return None
        return self._settle()

    def _take_census(self, samples: list[RankSample], settled: float) -> list[RankSample]:
        """Ask the ranks that look blocked whether they have other threads, and wait a little for the answers."""
        asked = [
            rank
            for rank, (phase, wait_table) in enumerate(samples)
            if phase == Phase.ALIVE and wait_table.free_threads != 0 and wait_table.looks_blocked(settled)
        ]
        for rank in asked:
            wake_agent(self.job, rank)
        for _ in range(5):
            if all(samples[rank].wait_table.free_threads is not None for rank in asked):
                break
            self._nap(0.01)
            samples = self.reader.sample()
        return samples

    def _settle(self) -> Verdict | None:
        started = time.monotonic()
        while True:
            self._take_census(self.reader.sample(), time.monotonic_ns())
            snapshot = self.reader.snapshot()
            stuck, live = prove(snapshot)
            waited = time.monotonic() - started
            pending = any(rank.status_pending for rank in snapshot.ranks)
            if not (live and waited < _GRACE) and not (pending and waited < _STATUS_GRACE):
                return self.diagnose(snapshot, stuck, live)
            self._nap(0.02)

    def diagnose(self, snapshot: Snapshot, stuck: list[Actor], live: set[int]) -> Verdict | None:
        self._seen = None
        if any(rank.failure for rank in snapshot.ranks):
            self.reader.add_tasks(snapshot)
            doomed = [actor for actor, wait in snapshot.waiting() if not (wait.may_expire or wait.signalled)]
            return Verdict(explain_failures(snapshot), doomed, snapshot)
        if not stuck:
            return None
        self.reader.add_tasks(snapshot)
        return Verdict(explain_stuck(snapshot, stuck, live), stuck, snapshot)

    def inspect(self, *, may_signal: bool = True) -> Snapshot:
        """A snapshot with everything: tasks, and the stacks of all threads."""
        request = ask_for_stacks(self.job, self._nap)
        snapshot = self.reader.snapshot()
        self.reader.add_tasks(snapshot)
        add_stacks(self.job, snapshot, request, self._nap, may_signal=may_signal)
        return snapshot

    def interrupt(self, reason: str) -> Verdict:
        """Say what the job was doing when it had to be ended."""
        if any(wait.seconds <= STALLED_AFTER for _, wait in self.reader.snapshot().waiting()):
            self._nap(STALLED_AFTER)  # to see whether those waits last
        snapshot = self.inspect()
        verdict = self.diagnose(snapshot, *prove(snapshot))
        if verdict is None:
            return Verdict(explain_running(snapshot, reason), [], snapshot)
        for finding in verdict.findings[:1]:
            finding.message = f"{reason}; {finding.message}"
        return verdict

    def timeouts(self) -> list[Timeout]:
        job_events = self.reader.job_events
        # An error that became a return code leaves no trace in a later failure, so it is not known to be dealt with.
        raised = {job_event["verdict"] for job_event in job_events.read("raised")} - {
            job_event["verdict"] for job_event in job_events.read("returned")
        }
        return [
            Timeout(
                job_event["verdict"],
                job_event["at"],
                Finding.from_json(finding),
                job_event["verdict"] in raised,
                job_event["proved"],
            )
            for job_event in job_events.read("verdict")
            for finding in job_event["findings"]
        ]

    def collisions(self) -> list[Collision]:
        strings: dict[int, StringTableReader] = {}
        return [self._collision(job_event, strings) for job_event in self.reader.job_events.read("lost-signal")]

    def _collision(self, job_event: JobEvent, strings: dict[int, StringTableReader]) -> Collision:
        sites = []
        verbs = (f"recorded {job_event['notify']}", "recorded it again, before a wait had cleared it")
        for (job, rank, stream, site), what in zip(job_event["records"], verbs, strict=True):
            if job == self.job.id:
                reader = strings.setdefault(rank, StringTableReader(self.job.file(f"strings-{rank}")))
                file, line = reader.line(site) or (None, None)
                device = job_event["device"] if rank == job_event["records"][1][1] else None
                sites.append(
                    Site(
                        rank,
                        self.job.row(rank)[Row.PID],
                        device,
                        None if stream == HOST else stream,
                        None,
                        file,
                        line,
                        what,
                    )
                )
        owner = job_event["owner"][1] if job_event["owner"][0] == self.job.id else None
        return Collision(
            job_event["at"],
            job_event["notify"],
            resource_of(job_event["ident"], WaitKind.NOTIFY),
            owner,
            job_event["merged"],
            sites,
        )

    def conclude(self, verdict: Verdict) -> list[Finding]:
        """The job's report."""
        findings = conclude(verdict.findings, verdict.snapshot, self.timeouts(), self.collisions())
        fired = dict.fromkeys(repr(job_event["spec"]) for job_event in self.reader.job_events.read("fault-fired"))
        for finding in findings[:1] if fired else ():
            finding.fix = f"Injected: {', '.join(fired)}. {finding.fix}".rstrip()
        return findings + self.unfired_faults()

    def unfired_faults(self, rank: int | None = None) -> list[Finding]:
        """Of the whole job, or of those that only ``rank`` could have fired."""
        job_events, job = self.reader.job_events, self.job
        fired = collections.Counter(
            (job_event["spec"], job_event["rank"]) for job_event in job_events.read("fault-fired")
        )
        armed = collections.Counter(
            (job_event["spec"], job_event["rank"]) for job_event in job_events.read("fault-armed")
        )
        specs = [spec for spec, where in armed - fired if rank in (None, where)]
        for spec in job.settings.faults:
            ours = rank is None or job.size == 1 or Fault(spec).values.get("rank") == rank
            specs += [spec] if ours and not any(spec == other for other, _ in fired) else []
        return unfired_faults(dict.fromkeys(specs))
