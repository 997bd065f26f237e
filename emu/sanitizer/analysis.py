"""``--check``: turning the ranks' journals into findings."""

from __future__ import annotations

import functools
from typing import IO

from emu.evidence.strings import StringTableReader
from emu.evidence.sync_trace import SyncTraceReader
from emu.job.job import Job, Row
from emu.report.findings import Finding, name_ranks
from emu.sanitizer.checker import Checker
from emu.sanitizer.hazards import Explainer, incomplete


def check(job: Job, file: IO[bytes], *, ended_well: bool) -> list[Finding]:
    """Once the ranks have ended, and while the job's names still exist."""
    reader, pids = SyncTraceReader(file), job.column(Row.PID)
    strings = [StringTableReader(job.file(f"strings-{rank}")) for rank in range(job.size)]
    line_of = functools.cache(lambda rank, site: strings[rank].line(site))
    checker = Checker().run(reader)
    explainer = Explainer(checker, pids, line_of)
    findings = explainer.findings(ended_well=ended_well) + explainer.leaks()
    if reader.has_inner:
        known = {(finding.kind, finding.message) for finding in findings}
        inner = Explainer(Checker(inner=True).run(reader), pids, line_of).findings(ended_well=False)
        findings += [finding for finding in inner if (finding.kind, finding.message) not in known]
    cut_short = [rank for rank, pid in enumerate(pids) if pid and rank not in checker.ended]
    if checker.gave_up or cut_short:
        findings.append(incomplete(checker.gave_up or f"the records of {name_ranks(cut_short)} stop before the end"))
    return findings
