"""The checker's hazards as findings. Those of the same lines, from a loop or from many ranks, are one."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from emu.evidence.strings import Line
from emu.evidence.sync_trace import READ, REDUCE, SIGNAL, WRITE
from emu.report.findings import Finding, Site, name_ranks
from emu.sanitizer.checker import Checker, Hazard, Made
from emu.sanitizer.history import Access

LEAK_FROM = 100  # live objects from one line, beyond two for each rank of the job
PLAIN_BUFFERS_LEAK_FROM = 1000  # the program still refers to these, as it might to a model's parameters
_VERBS = {READ: "reads", WRITE: "writes", REDUCE: "reduces into", SIGNAL: "signals on"}
_ORDER = ("use-after-free", "race", "uninitialized-read", "lost-signal", "unconsumed")
_OUTSIDE = (
    "Order that is made outside the emulator, by a file, a lock or MPI_Barrier, is invisible; "
    "declare it with emu.happens_before() and emu.happens_after(), or in C with emuHappensBefore and After."
)


class Explainer:
    """``line_of`` gives the line of a rank's site."""

    def __init__(self, checker: Checker, pids: Sequence[int], line_of: Callable[[int, int], Line | None]) -> None:
        self._checker, self._pids, self._line_of = checker, pids, line_of

    def findings(self, *, ended_well: bool) -> list[Finding]:
        checker = self._checker
        hazards = [*checker.hazards.values(), *(checker.unconsumed() if ended_well and not checker.gave_up else ())]
        # A read that races with the first write sees nothing in some runs. It is the race that is wrong in all.
        excused = {
            (hazard.subject, each.actor, each.site)
            for hazard in hazards
            if hazard.kind in ("race", "lost-signal")
            for each in hazard[2:]
            if each
        }
        groups: dict[tuple[int, tuple[Line, ...]], list[Hazard]] = collections.defaultdict(list)
        for hazard in hazards:
            if hazard.first is None and (hazard.subject, hazard.second.actor, hazard.second.site) in excused:
                continue
            if hazard.kind == "race" and hazard.first:  # the same whichever ran first
                first, second = sorted(
                    (hazard.first, hazard.second),
                    key=lambda each: (each.mode == READ, self._line(each), checker.actors[each.actor]),
                )
                hazard = hazard._replace(first=first, second=second)
            key = (_ORDER.index(hazard.kind), tuple(self._line(each) for each in (hazard.first, hazard.second) if each))
            groups[key].append(hazard)
        return [self._finding(groups[key]) for key in sorted(groups)]

    def _line(self, access: Access) -> Line:
        return self._line_of(self._checker.actors[access.actor][0], access.site) or Line("", 0)

    def _site(self, rank: int, site: int, what: str, stream: int | None = None, device: int | None = None) -> Site:
        file, line = self._line_of(rank, site) or (None, None)
        return Site(rank, self._pids[rank] or None, device, stream, None, file, line, what)

    def _act(self, access: Access, subject: Made | str) -> Site:
        rank, actor = self._checker.actors[access.actor]
        if isinstance(subject, str) or access.start == access.end:
            what = f"{access.what} {subject if isinstance(subject, str) else _label(subject)}"
        elif subject.kind == "communicator":
            what = f"calls {access.what} on {_label(subject)}"
        else:
            what = f"{_VERBS[access.mode]} {_bytes(subject, access.start, access.end)}, in {access.what}"
        pipe, device = self._checker.pipes.get((rank, actor)), self._checker.streams.get((rank, actor))
        site = self._site(
            rank, access.site, f"{pipe} {what}" if pipe else what, None if pipe or actor < 0 else actor, device
        )
        site.comm = subject.name if isinstance(subject, Made) and subject.kind == "communicator" else None
        return site

    def _who(self, access: Access) -> str:
        rank, actor = self._checker.actors[access.actor]
        return f"rank {rank}'s " + self._checker.pipes.get((rank, actor), f"stream {actor}" if actor >= 0 else "host")

    def _finding(self, group: list[Hazard]) -> Finding:
        group.sort(
            key=lambda each: [self._checker.actors[access.actor] for access in (each.first, each.second) if access]
        )
        sites = [self._act(access, each.subject) for each in group for access in (each.first, each.second) if access]
        if group[0].kind == "lost-signal":
            for site in sites[1::2]:
                site.what += " again"
        sites = list({(site.rank, site.stream, site.line, site.what): site for site in sites}.values())
        culprits = sorted({site.rank for site in sites})
        kind, subject, first, second = group[0]
        message, fix = self._words(kind, subject, first, second)
        if isinstance(subject, Made) and subject.kind != "communicator":
            sites.append(
                self._site(
                    subject.rank,
                    subject.site,
                    f"allocated {_label(subject)}, of {subject.length} bytes",
                    None,
                    subject.device,
                )
            )
        severity = "warning" if isinstance(subject, str) else "error"
        return Finding(
            "lost-signal" if isinstance(subject, str) else kind, severity, None, message, culprits, [], sites, fix
        )

    def _words(self, kind: str, subject: Made | str, first: Access | None, second: Access) -> tuple[str, str]:
        who = self._who(second)
        if isinstance(subject, str):
            if kind == "unconsumed":
                return (
                    f"{who} recorded {subject}, and no wait ever consumed that",
                    "On hardware it would release the next user's wait early.",
                )
            return (
                f"{who} records {subject} again, with no wait ordered in between; on hardware the two can merge",
                f"Before recording again, wait for the owner to acknowledge the last record. {_OUTSIDE}",
            )
        if first is None:
            message = f"{who} {_VERBS[second.mode]} {_bytes(subject, second.start, second.end)}"
            return f"{message}, not all of which were ever written", "Write or zero them first."
        if kind == "use-after-free":
            message = f"use after free: {self._who(first)} {first.what} {_label(subject)}, but {who} may still use it"
            return message, f"{self._missing(second, first)} {_OUTSIDE}"
        if subject.kind == "communicator":
            message = f"race: {self._who(first)} and {who} use {_label(subject)} in no fixed order"
            return (
                message,
                f"On hardware they may take each other's notifies. {self._missing(first, second)} {_OUTSIDE}",
            )
        overlap = _bytes(subject, max(first.start, second.start), min(first.end, second.end))
        message = f"race: {self._who(first)} {_VERBS[first.mode]} {overlap}, "
        message += f"and {who} {_VERBS[second.mode]} them, in no fixed order"
        return message, f"{self._missing(first, second)} Or order them the other way round. {_OUTSIDE}"

    def _missing(self, earlier: Access, later: Access) -> str:
        (rank, actor), (other_rank, other) = self._checker.actors[earlier.actor], self._checker.actors[later.actor]
        first, second = (self._checker.pipes.get(each, "") for each in ((rank, actor), (other_rank, other)))
        if first.startswith("non-blocking"):
            how = "a fence of the channel, before any signal that is to follow the transfer"
        elif first and second:
            same_core = rank == other_rank and first.split()[:2] == second.split()[:2]
            how = "a sync() or a barrier() between the pipes" if same_core else "a flag that is set after a barrier()"
        elif rank != other_rank:
            how = (
                "a notify that it records afterwards"
                if actor >= 0
                else "emu.barrier(), or a notify recorded afterwards"
            )
        elif actor < 0:
            how = "a join of that thread" if other < 0 else "enqueueing only afterwards"
        else:
            how = "synchronize()" if other < 0 else "an event that it records afterwards"
        waiter, awaited = (f"{self._who(each)} at {self._line(each)}" for each in (later, earlier))
        return f"A wait is missing, of {waiter} for {awaited}: use {how}."

    def leaks(self) -> list[Finding]:
        piles = collections.Counter((made.kind, made.rank, made.site) for made in self._checker.live.values())
        groups: dict[tuple[str, Line], list[Site]] = collections.defaultdict(list)
        for (kind, rank, site), count in sorted(piles.items()):
            if count >= (PLAIN_BUFFERS_LEAK_FROM if kind == "buffer" else LEAK_FROM) + 2 * (len(self._pids) - 1) and (
                line := self._line_of(rank, site)
            ):
                groups[kind, line].append(
                    self._site(
                        rank,
                        site,
                        f"made {count} {'notifies' if kind == 'notify' else f'{kind}s'} that are still alive",
                    )
                )
        fix = "Free or destroy each when done with it, or make one and reuse it. An exported buffer is never collected."
        return [
            Finding(
                "leak", "warning", None, f"{name_ranks(ranks)} {sites[0].what}, all at {line}", ranks, [], sites, fix
            )
            for (_, line), sites in groups.items()
            for ranks in [sorted({site.rank for site in sites})]
        ]


def incomplete(reason: str) -> Finding:
    fix = "What it reports is real, but it may have missed more."
    return Finding("incomplete-check", "warning", None, f"the check is incomplete: {reason}", [], [], [], fix)


def _label(made: Made) -> str:
    if made.kind == "communicator":
        return f"communicator {made.name!r}"
    return f"buffer {made.name!r}" if made.name else f"a buffer of rank {made.rank}"


def _bytes(made: Made, start: int, end: int) -> str:
    return f"bytes [{start - made.offset}, {end - made.offset}) of {_label(made)}"
