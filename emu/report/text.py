"""Findings as text for a terminal or an exception."""

from __future__ import annotations

import collections
import linecache
import os
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from emu.evidence.strings import Line
from emu.report.findings import Finding, Site, name_ranks

_STYLES = {"error": "1;31", "warning": "1;33", "culprit": "1;31", "rank": "1", "place": "36", "dim": "2", "fix": "32"}
_GROUPS_SHOWN, _BEHIND_SHOWN, _FRAMES_SHOWN = 8, 4, 8

Paint = Callable[[str, str], str]


class SiteGroup(NamedTuple):
    """Ranks that do the same thing at the same line. ``site`` is the first one's."""

    ranks: list[int]
    site: Site


def plain(text: str) -> str:
    """Users' text, with nothing left that a terminal would obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def source_of(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip()[:160] if file and line and os.path.isfile(file) else ""


def location_of(file: str | None, line: int | None) -> str:
    return str(Line(file, line or 0)) if file else ""


def describe(site: Site) -> str:
    what = site.what.splitlines()[0][:300]
    return what if site.stream is None else f"stream {site.stream} {what}"


def fold(finding: Finding) -> tuple[list[SiteGroup], list[SiteGroup]]:
    """The causes, and the ranks that only wait behind them."""
    groups: dict[object, SiteGroup] = {}
    repeats: collections.Counter[object] = collections.Counter()
    shown = {site.rank for site in finding.sites if site.role == "cause"}
    for site in finding.sites:
        if site.role == "behind":
            if site.rank in shown:
                continue
            shown.add(site.rank)
        # Ranks' numbers and names differ without meaning anything, except where the differences are the finding.
        what = site.what if finding.kind == "collective-mismatch" else re.sub(r"\d+", "", describe(site))
        key = (site.comm, site.role, site.rank in finding.culprits, site.file, site.line, what)
        repeats[site.rank, key] += 1  # two streams of one rank stay apart
        groups.setdefault((key, repeats[site.rank, key]), SiteGroup([], site)).ranks.append(site.rank)
    causes = [group for group in groups.values() if group.site.role == "cause"]
    return causes, [group for group in groups.values() if group.site.role == "behind"]


def render(findings: Sequence[Finding], *, prefix: str = "", colour: bool = False) -> str:
    def paint(style: str, text: str) -> str:
        return f"\x1b[{_STYLES[style]}m{plain(text)}\x1b[0m" if colour and style and text else plain(text)

    return "\n\n".join("\n".join(_lines(finding, prefix, paint)).rstrip() for finding in findings)


def _lines(finding: Finding, prefix: str, paint: Paint) -> Iterator[str]:
    label = "warning: " if finding.severity == "warning" else ""
    yield paint(finding.severity, f"{prefix}{label}{finding.message}" + (f" ({finding.code})" if finding.code else ""))
    yield ""
    causes, behind = fold(finding)
    width = max((len(name_ranks(group.ranks)) for group in causes[:_GROUPS_SHOWN] + behind[:_BEHIND_SHOWN]), default=0)
    width = min(width, 14)
    indent = " " * (width + 4)

    def heading(group: SiteGroup, text: str) -> str:
        style = "culprit" if group.site.rank in finding.culprits else "rank"
        return f"  {paint(style, name_ranks(group.ranks).ljust(width))}  {paint('', text)}"

    def located(file: str | None, line: int | None, function: str = "") -> str:
        where = location_of(file, line) + (f" in {function}" if function else "")
        return f"{indent}{paint('place', where)}   {paint('', source_of(file, line))}".rstrip()

    for group in causes[:_GROUPS_SHOWN]:
        site = group.site
        yield heading(group, describe(site))
        if len(site.stack) > 1:
            if len(site.stack) > _FRAMES_SHOWN:
                yield indent + paint("dim", f"... {len(site.stack) - _FRAMES_SHOWN} outer frames")
            yield from (located(*frame) for frame in site.stack[-_FRAMES_SHOWN:])
        elif site.file:
            yield located(site.file, site.line)
        if site.details and len(set(group.ranks)) > 1:
            yield indent + paint("dim", f"on rank {site.rank}, for one:")
        yield from (indent + paint("dim", detail) for detail in site.details)
    for group in behind[:_BEHIND_SHOWN]:
        site = group.site
        yield heading(group, f"behind them: {describe(site)}  ") + paint("place", location_of(site.file, site.line))
    if hidden := [rank for group in causes[_GROUPS_SHOWN:] + behind[_BEHIND_SHOWN:] for rank in group.ranks]:
        yield paint("dim", f"  and more on {name_ranks(hidden)}; --report has every line")
    if finding.sites:
        yield ""
    roles = (("at fault", finding.culprits), ("held up", finding.victims))
    if summary := "; ".join(f"{role}: {name_ranks(ranks)}" for role, ranks in roles if ranks):
        yield f"  {summary}"
    yield from (
        paint("fix", line) for line in textwrap.wrap(finding.fix, 100, initial_indent="  ", subsequent_indent="  ")
    )


def wants_colour(fd: int) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (os.isatty(fd) and os.environ.get("TERM") != "dumb")
