"""Findings, and the JSON report that holds them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from emu.evidence.snapshot import Frame

REPORT_VERSION = 1
KINDS = (
    "rank-failed",
    "rank-exited",
    "deadlock",
    "slow-rank",
    "collective-mismatch",
    "lost-signal",
    "race",
    "use-after-free",
    "uninitialized-read",
    "leak",
    "incomplete-check",
    "unfired-fault",
)
NOTIFY_TIMEOUT_CODE = "EI0002"


@dataclass
class Site:
    rank: int
    pid: int | None
    device: int | None
    stream: int | None
    comm: str | None
    file: str | None
    line: int | None
    what: str
    role: str = "cause"  # "behind": it only waits, directly or not, for one of the causes
    details: list[str] = field(default_factory=list)
    stack: list[Frame] = field(default_factory=list)


@dataclass
class Finding:
    kind: str
    severity: str
    code: str | None
    message: str
    culprits: list[int]
    victims: list[int]
    sites: list[Site]
    fix: str = ""
    waits_for: list[tuple[int, int]] = field(default_factory=list)  # pairs of ranks

    def to_json(self) -> dict[str, Any]:
        sites = [{**vars(site), "stack": [frame._asdict() for frame in site.stack]} for site in self.sites]
        return {**vars(self), "sites": sites, "waits_for": [list(pair) for pair in self.waits_for]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Finding:
        sites = [Site(**{**site, "stack": [Frame(**frame) for frame in site["stack"]]}) for site in data["sites"]]
        return cls(**{**data, "sites": sites, "waits_for": [(a, b) for a, b in data["waits_for"]]})

    def as_warning(self) -> Finding:
        return dataclasses.replace(self, severity="warning")


def report_json(findings: Sequence[Finding]) -> dict[str, Any]:
    return {"version": REPORT_VERSION, "findings": [finding.to_json() for finding in findings]}


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0, 2-63"."""
    ordered = sorted(set(ranks))
    spans = []
    for _, group in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in group]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else list(map(str, run))
    if len(spans) > 8:
        spans[6:-1] = ["..."]
        spans[-1] += f" ({len(ordered)} in all)"
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(spans)}"


def agree(ranks: Iterable[int], one: str, many: str) -> str:
    """The ranks' names, and the verb that goes with their number."""
    distinct = set(ranks)
    return f"{name_ranks(distinct)} {one if len(distinct) == 1 else many}"
