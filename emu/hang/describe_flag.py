"""What a wait on a flag means to the diagnosis."""

import functools
import os

from emu.evidence.conditions import Until
from emu.evidence.snapshot import WaitInfo
from emu.evidence.strings import StringTableReader
from emu.evidence.wait_table import PostedWait, counter_home
from emu.hang.sites import at
from emu.ipc import files
from emu.ipc.names import DEVICE_MEMORY, SHM_DIR, Uid
from emu.job import keys
from emu.job.job import Job
from emu.memory import flag
from emu.memory.region import exported_range
from emu.report.findings import name_ranks

_TAGS, _ROUND_BITS = 1000, 15


class FlagDescriber:
    """For one snapshot."""

    def __init__(self, job: Job, strings: list[StringTableReader]) -> None:
        self._job, self._strings = job, strings
        self._exports = functools.cache(self._read_exports)

    def describe(self, wait: WaitInfo, rank: int, posted: PostedWait) -> None:
        home, label = counter_home(posted), self._strings[rank].text(posted.name) or "a flag"
        seen = flag.observe(posted)
        wait.what, wait.lacks = f"waits for {label}" + (f" to {seen.condition}" if seen else ""), "write it"
        if home.job != self._job.id:
            wait.outsiders, wait.facts = True, [f"it is in the memory of job {home.job:08x}"]
            return
        # Memory loses its name only when no process has it open, so then the waiter has gone on.
        wait.signalled = seen is None or seen.is_over
        if seen is None:
            return
        reaches = [reach for start, end, reach in self._exports(home) if start <= posted.offset < end]
        importers = frozenset({home.rank}).union(*(reach.importers for reach in reaches))
        wait.any_of = importers.union(*(reach.openers for reach in reaches))
        wait.outsiders = any(reach.outsiders for reach in reaches)
        wait.facts = [f"it holds {seen.value}"]
        if (writer := seen.writer) and writer.job == self._job.id:
            line = self._strings[writer.rank].line(writer.site)
            block = f", block {writer.block}," * (writer.block != flag.NO_BLOCK)
            wait.facts[0] += f"; rank {writer.rank}{block} last wrote it{at(line)}"
            wait.last_act = (writer.rank, line)
        if seen.meant is not None:
            wait.expected = frozenset({seen.meant})
        elif wait.last_act and writer and writer.how != flag.ADDED and seen.value:  # not a counter, nor a reset
            wait.expected = frozenset({writer.rank})
        elif home.rank != rank:
            wait.expected = frozenset({home.rank})
        else:
            wait.expected = importers - {rank} or frozenset(() if wait.outsiders else {rank})
            if len(wait.expected) > 1:
                wait.facts.append(f"any of {name_ranks(wait.expected)} may be meant to write it")
        _explain_value(wait, seen)
        if len(wait.expected) > 1:
            wait.last_act = None  # or those that have exited would be taken to have done their part

    @functools.cached_property
    def _key_names(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for name in os.listdir(SHM_DIR):
            if name.startswith(f"{DEVICE_MEMORY}{self._job.id:08x}-") and name.endswith("-key"):
                names.setdefault(Uid.find(name).rank, []).append(name)
        return names

    def _read_exports(self, arena: Uid) -> list[tuple[int, int, keys.Reach]]:
        copies = filter(None, map(files.read, self._key_names.get(arena.rank, ())))
        return [(*span, keys.reach_of(self._job, data)) for data in copies if (span := exported_range(data, arena))]


def _explain_value(wait: WaitInfo, seen: flag.Seen) -> None:
    is_ahead = seen.value > seen.wanted
    if seen.is_tag and seen.writer and seen.writer.how == flag.TAGGED:
        wanted, held = (value >> _ROUND_BITS if value > _TAGS else value for value in (seen.wanted, seen.value))
        if 0 < held <= _TAGS and held != wanted:
            is_ahead = (held - wanted) % _TAGS < _TAGS // 2
            if not is_ahead:
                wait.facts.append(f"that is a stale tag: it was last written in the launch of tag {held}, not {wanted}")
                wait.value_advice = (
                    "Every rank must make the same launches, and set each flag in each launch that waits on it."
                )
    if is_ahead and seen.until == Until.EQUAL:
        wait.facts.append(f"that is an overshoot: it has gone past {seen.wanted}, and the wait is for equality")
        wait.value_advice = (
            "Wait for at least the value, or have the writer wait for an acknowledgement before it goes on."
        )
        if wait.last_act and seen.writer and seen.writer.how != flag.ADDED:
            wait.expected = frozenset({wait.last_act[0]})
