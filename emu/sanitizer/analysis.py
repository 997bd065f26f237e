"""The entry to ``--check``: read a job's sync trace, run the checker on it, and explain what it found."""

from __future__ import annotations

import functools
from typing import IO

from emu.evidence.frames import Line
from emu.evidence.strings import StringTables
from emu.evidence.sync_trace import SyncTraceReader
from emu.job.job import Job, RankWord
from emu.report.findings import Finding, name_ranks
from emu.sanitizer.checker import Checker
from emu.sanitizer.hazards import Explainer, incomplete


def check(job: Job, file: IO[bytes], *, ended_well: bool) -> list[Finding]:
    """The findings in the sync trace ``file``. Call it once the ranks have ended, while their string tables exist."""
    trace = SyncTraceReader(file, job.started_at)
    pids = job.column(RankWord.PID)
    string_tables = StringTables(job.file)

    @functools.cache
    def line_of(rank: int, site: int) -> Line | None:
        return string_tables[rank].line(site)

    checker = Checker().run(trace)
    explainer = Explainer(checker, pids, line_of)
    findings = explainer.findings(ended_well=ended_well) + explainer.leaks()
    if trace.has_inner:
        known = {(finding.kind, finding.message) for finding in findings}
        in_schedules = Explainer(Checker(inner=True).run(trace), pids, line_of).findings(ended_well=False)
        findings += [finding for finding in in_schedules if (finding.kind, finding.message) not in known]
    cut_short = [rank for rank, pid in enumerate(pids) if pid and rank not in checker.complete_ranks]
    if checker.gave_up:
        findings.append(incomplete(checker.gave_up))
    elif cut_short:
        findings.append(incomplete(f"the records of {name_ranks(cut_short)} stop before the end"))
    return findings
