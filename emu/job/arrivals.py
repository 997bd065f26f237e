"""Where a job's ranks came from, and who else was seen about to join. Only ``admission`` writes this."""

from __future__ import annotations

import json
from collections.abc import Iterable

from emu.ipc import files, processes
from emu.job.job import Job, RankWord


class Arrivals:
    """A copy, for one thread. Processes are known by ``Process.ident``."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.starters: set[str] = set()
        self.joined: set[str] = set()  # the ranks' processes, and their ancestors up to their slots
        self.expected: set[str] = set()  # those that looked like ranks of this job, or its launcher
        for line in files.read(job.file("arrivals")).split(b"\n")[:-1]:
            starters, joined, expected = json.loads(line)
            self.starters.update(starters)
            self.joined.update(joined)
            self.expected.update(expected)

    def add(self, starter: str, joined: Iterable[str], expected: Iterable[str]) -> None:
        news = [[starter], list(joined), list(set(expected) - self.expected)]
        files.write(self.job.file("arrivals"), json.dumps(news).encode() + b"\n")
        self.starters.update(news[0])
        self.joined.update(news[1])
        self.expected.update(news[2])

    def has_nobody_left(self) -> bool:
        """Whether every process that the starters have running is a rank already. One may still start more."""
        starters = {int(ident.partition(":")[0]) for ident in self.starters if processes.is_alive(ident)}
        children = {each.ident for each in processes.everybody().values() if each.parent_pid in starters}
        return bool(self.starters) and not (children | set(self.awaited())) - self.joined - self.starters

    def awaited(self) -> list[str]:
        """The live processes from which a rank may yet come."""
        job = self.job
        if not (job.takes_workers or job.refusal()) and all(job.column(RankWord.PID)):
            return []
        return list(filter(processes.is_alive, self.expected - self.joined))
