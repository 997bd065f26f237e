"""One report for the job: which of the things that were noticed is the root cause."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from emu.evidence.snapshot import Snapshot
from emu.report.findings import Finding, Site, name_ranks


@dataclass
class Timeout:
    """A stream's wait expired."""

    verdict: str
    at: int
    finding: Finding
    raised: bool  # the program got the error
    proved: bool = False  # it turned out to be stuck for good


@dataclass
class Collision:
    """A record found its notify still set."""

    at: int
    notify: str
    resource: int
    owner: int | None  # None if it is in another job
    merged: bool
    records: list[Site]  # the earlier and the later; only the later, if the earlier was another job's


def conclude(
    ending: Sequence[Finding], snapshot: Snapshot, timeouts: Sequence[Timeout], collisions: Sequence[Collision]
) -> list[Finding]:
    """``ending`` is what ended the job. A timeout is an error too, unless the program dealt with it."""
    fatal = {rank.failure.verdict for rank in snapshot.ranks if rank.failure}
    unhandled = [each for each in timeouts if each.proved or each.verdict in fatal or (ending and not each.raised)]
    errors = _distinct([each.finding for each in unhandled])
    hurt = {rank for finding in errors for rank in finding.victims}
    # A stream goes on after a timeout, with data that never came. What its rank did next proves nothing.
    errors = _distinct(errors + [finding for finding in ending if not (hurt and hurt.issuperset(finding.culprits))])
    handled = [each.finding.as_warning() for each in timeouts if each not in unhandled]
    before = min((each.at for each in timeouts), default=None)
    early = [each for each in collisions if before is None or each.at < before]
    awaited = {wait.resource for _, wait in snapshot.waiting()} if errors else set()
    causes = [each for each in early if each.merged and each.resource in awaited]
    return _distinct([*lost_signals(causes), *errors, *handled, *lost_signals([c for c in early if c not in causes])])


def _distinct(findings: Sequence[Finding]) -> list[Finding]:
    first: dict[object, Finding] = {}
    for finding in findings:
        lines = {(site.file, site.line) for site in finding.sites if finding.kind == "lost-signal"}
        first.setdefault((finding.kind, *finding.culprits, *sorted(map(str, lines))), finding)
    return list(first.values())


def lost_signals(collisions: Sequence[Collision]) -> list[Finding]:
    """One warning for each pair of lines."""
    groups: dict[object, list[Collision]] = {}
    for collision in collisions:
        groups.setdefault(tuple((site.file, site.line) for site in collision.records), []).append(collision)
    findings = []
    for group in groups.values():
        group.sort(key=lambda each: each.records[-1].rank)
        sites = list({(site.rank, site.stream, site.what): site for each in group for site in each.records}.values())
        culprits = sorted({site.rank for site in sites})
        owners = sorted({each.owner for each in group if each.owner is not None})
        effect = "the two merged, as on hardware" if group[0].merged else "on hardware the two would merge"
        message = f"{name_ranks(culprits)} recorded {group[0].notify} while it was still set; {effect}"
        fix = (
            "A notify is one bit, so one of its waits would never end. Before recording again, wait for the "
            "owner to acknowledge the last record, on a second notify."
        )
        victims = [rank for rank in owners if rank not in culprits]
        findings.append(Finding("lost-signal", "warning", None, message, culprits, victims, sites, fix))
    return findings


def unfired_faults(specs: Iterable[str]) -> list[Finding]:
    fix = "No operation matched it, or fewer than its nth=, or the job ended first."
    return [
        Finding("unfired-fault", "warning", None, f"the fault {spec!r} never fired", [], [], [], fix) for spec in specs
    ]
