"""The buffers, notifies, streams and communicators that are alive, and which of them have leaked.

A leak is what keeps growing. A model's parameters or a pool of notifies may be as many, and as long-lived, but the
program goes on using them, or at least stops making more.

Time here is a *moment*: the number of objects that the job had made by then. A task counts for the moment at which it
was enqueued, so the verdict does not depend on how far a host runs ahead of its streams.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LEAK_FROM = {"buffer": 1000, "exported buffer": 100, "notify": 100, "stream": 100, "communicator": 32}  # of one line
_STEPS_OF_A_LEAK = 10  # plain buffers are a leak only if work came between them this many times
_SPARE_MOMENTS = 10_000  # how many a rank's work may be counted for, beyond those of the live objects


class TracedObject(NamedTuple):
    """A buffer, notify, stream or the like: the rank that made it, and the fields of its ``Created`` record."""

    rank: int
    site: int
    kind: str
    ident: int
    name: str
    device: int
    offset: int
    length: int


class Leak(NamedTuple):
    kind: str
    rank: int
    site: int
    alive: int


@dataclass(slots=True)
class Life:
    made_at: int
    used_at: int = 0  # last, by anyone
    was_in_a_task: bool = False


class LiveObjects:
    """Follows the lives of a job's objects, and how much work each rank does between making one and the next."""

    def __init__(self) -> None:
        self.now = 0
        self._live: dict[tuple[int, str, int], tuple[TracedObject, Life]] = {}  # by rank, kind and ident
        self._work: dict[int, dict[int, int]] = collections.defaultdict(dict)  # by rank and moment

    def add(self, resource: TracedObject) -> Life:
        self.now += 1
        life = Life(self.now)
        self._live[resource.rank, resource.kind, resource.ident] = (resource, life)
        if len(self._work[resource.rank]) > 2 * len(self._live) + _SPARE_MOMENTS:
            self._condense_work(resource.rank)
        return life

    def remove(self, rank: int, kind: str, ident: int) -> None:
        self._live.pop((rank, kind, ident), None)

    def life_of(self, rank: int, kind: str, ident: int) -> Life | None:
        entry = self._live.get((rank, kind, ident))
        return entry[1] if entry else None

    def count_work(self, rank: int, moment: int) -> None:
        work = self._work[rank]
        work[moment] = work.get(moment, 0) + 1

    def leaks(self, ranks: int) -> list[Leak]:
        """The lines that leak, in a job of that many ranks. A line may make two more objects for each peer."""
        by_line: dict[tuple[str, int, int], list[Life]] = collections.defaultdict(list)
        for resource, life in self._live.values():
            if resource.kind == "exported buffer" and (buffer := self.life_of(resource.rank, "buffer", resource.ident)):
                life.used_at = buffer.used_at
            by_line[resource.kind, resource.rank, resource.site].append(life)
        # What a communicator has made for itself is no leak of its own.
        of_communicators = {(rank, site) for kind, rank, site in by_line if kind == "communicator"}
        return [
            Leak(kind, rank, site, len(lives))
            for (kind, rank, site), lives in sorted(by_line.items())
            if kind in LEAK_FROM
            and (kind == "communicator" or (rank, site) not in of_communicators)
            and len(lives) >= LEAK_FROM[kind] + 2 * (ranks - 1)
            and self._keeps_growing(kind, rank, sorted(lives, key=lambda life: life.made_at))
        ]

    def _keeps_growing(self, kind: str, rank: int, lives: Sequence[Life]) -> bool:
        """``lives`` are those of one line's objects, the oldest first."""
        newest = lives[-1].made_at
        if any(life.used_at >= newest for life in lives[: len(lives) // 2]):
            return False
        work = self._work_after_each(rank, [life.made_at for life in lives])
        work_since_newest = work.pop(newest, 0)
        if work_since_newest > sum(work.values()):
            return False
        return kind != "buffer" or len(work) >= _STEPS_OF_A_LEAK

    def _work_after_each(self, rank: int, moments: Sequence[int]) -> dict[int, int]:
        """How much work the rank did from each of these sorted moments to the next, where it did any."""
        work: collections.Counter[int] = collections.Counter()
        for moment, amount in self._work[rank].items():
            if index := bisect.bisect(moments, moment):
                work[moments[index - 1]] += amount
        return dict(work)

    def _condense_work(self, rank: int) -> None:
        """Only the moments of live objects matter, so the check's memory need not grow with a job's temporaries."""
        self._work[rank] = self._work_after_each(rank, sorted(life.made_at for _, life in self._live.values()))
