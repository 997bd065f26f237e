"""Keeping freed addresses out of use for as long as a task might still write to them.

A kernel is host code, and cannot be stopped; nor can a peer's copy that has begun. A compiled kernel need not even say
which memory it uses. So addresses that the program frees are handed out again only when every task that was unfinished
at that moment has finished, in every rank that could reach them.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from emu.core.rank_context import RankContext
from emu.errors import EmuError
from emu.evidence.wait_table import TaskCounts, WaitTableCopy


class _Held(NamedTuple):
    unfinished: dict[int, dict[int, TaskCounts]]  # by rank, and by slot of its wait table
    releases: list[Callable[[], object]]


class Quarantine:
    """A rank has one. Any thread may use it; ``release`` functions are called without its lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: collections.deque[_Held] = collections.deque()
        self._holding_all: list[None] = []  # an item for each ``hold_all`` that is in force

    def hold(self, rank_context: RankContext, ranks: Iterable[int], release: Callable[[], object]) -> bool:
        """Have ``release`` called once these ranks' present tasks are done. False if there is nothing to wait for."""
        self.release_expired(rank_context)
        try:
            unfinished = {rank: streams for rank in ranks if (streams := _busy_streams(rank_context, rank))}
        except EmuError:  # no descriptor is left to read a peer's table with, so the addresses stay taken
            return True
        if not (unfinished or self._holding_all):
            return False
        with self._lock:
            if self._held and self._held[-1].unfinished == unfinished:
                self._held[-1].releases.append(release)
            else:
                self._held.append(_Held(unfinished, [release]))
        return True

    def hold_all(self, rank_context: RankContext, ranks: Iterable[int]) -> None:
        """A call has failed while these peers may be working on its buffers. Release nothing until they are done."""
        with contextlib.suppress(EmuError):
            unfinished = {rank: _busy_streams(rank_context, rank) for rank in ranks}
            with self._lock:
                self._holding_all.append(None)
                self._held.appendleft(_Held(unfinished, [self._holding_all.pop]))

    def release_expired(self, rank_context: RankContext) -> None:
        if not self._held:
            return
        expired = []
        with self._lock, contextlib.suppress(EmuError):
            now: dict[int, dict[int, TaskCounts]] = {}
            for _ in range(len(self._held)):  # not later entries, which may be newer than the tables that we read
                unfinished = self._held[0].unfinished
                now.update({rank: _busy_streams(rank_context, rank) for rank in unfinished.keys() - now.keys()})
                if not all(_have_finished(streams, now[rank]) for rank, streams in unfinished.items()):
                    break
                expired += self._held.popleft().releases
        for release in expired:
            release()


def _busy_streams(rank_context: RankContext, rank: int) -> dict[int, TaskCounts]:
    if rank == rank_context.rank:
        return rank_context.wait_table.copy().busy_streams()
    job = rank_context.job
    streams = WaitTableCopy.read(job.file(f"waits-{rank}")).busy_streams()
    return streams if streams and job.is_alive(rank) else {}


def _have_finished(then: dict[int, TaskCounts], now: dict[int, TaskCounts]) -> bool:
    """If a slot has gone to a new stream meanwhile, this can only wait longer than it must."""
    return all(slot not in now or now[slot].done >= counts.enqueued for slot, counts in then.items())
