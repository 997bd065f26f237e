"""What the waits of a communicator mean to the diagnosis."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable

from emu.evidence import roster
from emu.evidence.roster import RosterCopy
from emu.evidence.snapshot import WaitInfo
from emu.evidence.wait_table import PostedWait, WaitKind, counter_home
from emu.ipc.names import Uid
from emu.job.job import Job
from emu.report.findings import name_ranks


class CommDescriber:
    """For one snapshot."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._seen: dict[Uid, _Seen | None] = {}

    def describe(self, wait: WaitInfo, posted: PostedWait, name: str) -> None:
        home = counter_home(posted)
        if home not in self._seen:
            image = RosterCopy.read(home)
            self._seen[home] = _Seen(self._job, image) if image else None
        seen = self._seen[home]
        if seen is None:
            wait.what, wait.outsiders = "waits in a communicator of another job", True
            return
        wait.comm = seen.image.name
        if posted.kind == WaitKind.CONNECT:
            seen.connect(wait, name)
        elif posted.kind == WaitKind.OFFER:
            seen.offer(wait, posted, name)
        elif posted.kind == WaitKind.COLLECTIVE:
            seen.collective(wait, posted, name)
        else:
            seen.transfer(wait, posted, name)
        wait.signalled |= bool(seen.image.header[roster.BROKEN_BY])


class _Seen:
    def __init__(self, job: Job, image: RosterCopy) -> None:
        self._job, self.image = job, image
        places = [roster.unpack_who(row[roster.WHO]) for row in image.rows]
        self._ranks = [rank if owner == job.id and rank >= 0 else None for owner, rank in places]
        self._label = f"communicator {image.name!r}"
        self._members = f"{self._label} has {self._names(range(len(places)))}"
        self._late: dict[int, tuple[list[int], frozenset[int], list[str]]] = {}

    def _in_job(self, members: Iterable[int]) -> frozenset[int]:
        return frozenset(rank for member in members if (rank := self._ranks[member]) is not None)

    def _names(self, members: Iterable[int]) -> str:
        listed = list(members)
        ranks, foreign = self._in_job(listed), sum(self._ranks[member] is None for member in listed)
        names = [name_ranks(ranks)] * bool(ranks) + [f"{foreign} outside this job"] * bool(foreign)
        if len(set(self._ranks) - {None}) < len(self._ranks) - self._ranks.count(None):  # a process has several
            names[0] += f" (device {', '.join(str(self.image.rows[member][roster.DEVICE]) for member in listed[:16])})"
        return " and ".join(names)

    def _destroyed(self, members: Iterable[int]) -> list[str]:
        gone = [member for member in members if self.image.rows[member][roster.STATE] == roster.DESTROYED]
        return [f"it was destroyed on {self._names(gone)}"] if gone else []

    def connect(self, wait: WaitInfo, code: str) -> None:
        wait.what, wait.lacks, wait.code = f"waits for the other members of {self._label}", "join it", code
        known = self._connecting
        wait.signalled, wait.facts, wait.outsiders = known.signalled, known.facts, known.outsiders
        wait.all_of, wait.any_of, wait.expected = known.all_of, known.any_of, known.expected

    @functools.cached_property
    def _connecting(self) -> WaitInfo:
        rows, everyone = self.image.rows, self._job.everyone
        absent = [member for member, row in enumerate(rows) if row[roster.STATE] == roster.ABSENT]
        arrived = sorted(set(range(len(rows))) - set(absent))
        wait = WaitInfo("", signalled=not absent, facts=[f"arrived: {self._names(arrived)}"])
        if all(rows[member][roster.WHO] for member in absent):
            wait.all_of = wait.expected = self._in_job(absent)
            wait.outsiders = not wait.all_of
            wait.facts[0] += f"; not arrived: {self._names(absent)}" if absent else ""
            return wait
        # Any process that has the root info may yet join. It is taken to be for this job only if that fits exactly.
        fits = len(rows) == self._job.size and len(self._in_job(arrived)) == len(arrived)
        wait.any_of, wait.outsiders = everyone, not fits or len(arrived) < 2
        wait.expected = everyone - self._in_job(arrived)
        wait.facts[0] += f"; not arrived: the communicator's {name_ranks(absent)}"
        return wait

    def collective(self, wait: WaitInfo, posted: PostedWait, name: str) -> None:
        number, header = (posted.target + 1) // 2, self.image.header
        wait.what, wait.lacks = f"waits in {name}, call {number} on {self._label}", "make that call"
        wait.signalled = header[roster.PHASE] >= posted.target
        if posted.target not in self._late:
            field, rows = (
                (roster.ARRIVED, self.image.rows)
                if posted.target % 2
                else (roster.WORKED, self.image.rows[: header[roster.WORKERS]])
            )
            late = [member for member, row in enumerate(rows) if row[field] < number]
            state = "not there yet" if posted.target % 2 else "still working on it"
            facts = [f"{self._members}; {state}: {self._names(late)}", *self._destroyed(late)] if late else []
            self._late[posted.target] = (late, self._in_job(late), facts)
        late, ranks, wait.facts = self._late[posted.target]
        wait.all_of = wait.expected = ranks
        wait.signalled |= not late
        wait.outsiders = not ranks
        wait.advice = "All members must make their calls, on all communicators that they share, in the same order."

    def offer(self, wait: WaitInfo, posted: PostedWait, name: str) -> None:
        """``name`` is the JSON of what the members are to do, and of those that have not."""
        what, late = json.loads(name or '["meet", []]')
        wait.what, wait.lacks, wait.code = (
            f"waits for {self._names(late)} to {what} on {self._label}",
            "do so",
            "EI0006",
        )
        wait.signalled = self.image.rows[posted.index_][roster.PROGRESS] >= posted.target
        wait.all_of = wait.expected = self._in_job(late)
        wait.outsiders, wait.facts = not wait.all_of, self._destroyed(late)

    def transfer(self, wait: WaitInfo, posted: PostedWait, name: str) -> None:
        """``name`` is the JSON of the members that it has yet to send to, and to receive from."""
        targets, sources = json.loads(name or "[[], []]")
        parts = [
            f"{verb} {self._names(peers)}" for verb, peers in (("send to", targets), ("receive from", sources)) if peers
        ]
        wait.what = f"waits to {' and '.join(parts) or 'send or receive'} on {self._label}"
        wait.lacks = "receive" if not sources else "send" if not targets else "answer"
        wait.signalled = self.image.rows[posted.index_][roster.PROGRESS] >= posted.target
        wait.any_of = wait.expected = self._in_job(targets + sources)
        wait.outsiders = not parts or any(self._ranks[peer] is None for peer in targets + sources)
        wait.facts = [self._members, *self._destroyed(targets + sources)]
        wait.advice = "A send waits for its recv. Put both in one batch_send_recv, or have one side receive first."
