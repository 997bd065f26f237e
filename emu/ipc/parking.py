"""A condition variable for processes that may die: a mutex, and a table of who sleeps for what.

A sleeper leaves a tag and the id of its own semaphore. Whoever changes the guarded state takes the entries with that
tag out, and posts their semaphores. Nobody can take another's wake-up, and a sleeper that died holds nobody up.
A wake-up is only a hint, so a table that a death left with a torn or doubled entry does no harm.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from emu.errors import AclCode, EmuError
from emu.ipc.mutex import MUTEX_BYTES, Mutex
from emu.ipc.names import MissingName, Uid
from emu.ipc.segment import Segment
from emu.ipc.semaphore import Semaphore

CAPACITY = 2040
_COUNT = MUTEX_BYTES // 8
_FIRST = _COUNT + 1  # an entry is two words: tag << 16 | rank, and job << 32 | serial

Sleeper = tuple[int, int]  # rank, and job << 32 | serial


class ParkingLot(Mutex):
    """Hold the mutex around every method. Tags have at most 48 bits."""

    size = 8 * (_FIRST + 2 * CAPACITY)

    def __init__(self, segment: Segment) -> None:
        super().__init__(segment)
        self._words = segment.words

    def park(self, tag: int, semaphore: Semaphore) -> None:
        words = self._words
        count = words[_COUNT]
        if count == CAPACITY:
            raise EmuError(f"more than {CAPACITY} threads wait on one device at once", AclCode.RT_NO_STREAM_RESOURCE)
        job, rank, serial = semaphore.uid
        words[_FIRST + 2 * count] = tag << 16 | rank
        words[_FIRST + 2 * count + 1] = job << 32 | serial
        words[_COUNT] = count + 1

    def leave(self, semaphore: Semaphore) -> None:
        """Take out that semaphore's entry, if it still has one."""
        words = self._words
        count = words[_COUNT]
        if count:
            job, rank, serial = semaphore.uid
            semaphores = words[_FIRST + 1 : _FIRST + 2 * count : 2].tolist()
            index = -1
            for _ in range(semaphores.count(job << 32 | serial)):
                index = semaphores.index(job << 32 | serial, index + 1)
                if words[_FIRST + 2 * index] & 0xFFFF == rank:
                    self._remove(_FIRST + 2 * index)
                    return

    @property
    def is_empty(self) -> bool:
        """A guess, if the mutex is not held."""
        return not self._words[_COUNT]

    def unpark(self, tag: int, most: int = CAPACITY) -> list[Sleeper]:
        """Take out the sleepers with ``tag``. Pass them to ``wake`` after unlocking."""
        words = self._words
        found = []
        at = _FIRST + 2 * words[_COUNT]
        while at > _FIRST:
            at -= 2
            if words[at] >> 16 == tag:
                found.append((words[at] & 0xFFFF, words[at + 1]))
                self._remove(at)
                if len(found) == most:
                    break
        return found

    def unpark_range(self, start: int, end: int) -> list[Sleeper]:
        """Take out the sleepers with any tag from ``start`` up to ``end``."""
        words = self._words
        entries = words[_FIRST : _FIRST + 2 * words[_COUNT]].tolist()
        found = []
        for at in range(len(entries) - 2, -1, -2):
            if start <= entries[at] >> 16 < end:
                found.append((entries[at] & 0xFFFF, entries[at + 1]))
                self._remove(_FIRST + at)
        return found

    def _remove(self, at: int) -> None:
        words = self._words
        count = words[_COUNT] - 1
        words[at] = words[_FIRST + 2 * count]
        words[at + 1] = words[_FIRST + 2 * count + 1]
        words[_COUNT] = count


def is_parked(copy: bytes, semaphore: Uid) -> bool:
    """Whether a copy of a lot shows a sleeper on that semaphore."""
    words = memoryview(copy).cast("Q")
    entries = words[_FIRST : _FIRST + 2 * words[_COUNT]].tolist()
    return (semaphore.rank, semaphore.job << 32 | semaphore.serial) in zip(
        (tag & 0xFFFF for tag in entries[::2]), entries[1::2], strict=True
    )


@functools.lru_cache(maxsize=4096)
def _semaphore(rank: int, packed: int) -> Semaphore:
    return Semaphore.open(Uid(packed >> 32, rank, packed & 0xFFFFFFFF))


def wake(sleepers: Iterable[Sleeper]) -> None:
    for sleeper in sleepers:
        try:  # noqa: SIM105 (suppress() would double the cost of a wake-up)
            _semaphore(*sleeper).post()
        except MissingName:  # the sleeper's job has ended
            pass


def post_semaphore(uid: Uid) -> None:
    """Post a semaphore known by its id."""
    wake([(uid.rank, uid.job << 32 | uid.serial)])
