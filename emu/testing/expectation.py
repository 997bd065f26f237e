"""The finding that a test expects: the options ``expect``, ``culprit`` and ``match``."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from emu.errors import EmuError
from emu.report.findings import KINDS, Finding

_MEMORY_ERRORS = ("race", "use-after-free", "uninitialized-read")


class Expectation(NamedTuple):
    kind: str
    culprit: int | None  # a rank that must be among those at fault
    match: re.Pattern[str] | None  # searched for in the message, and in what each site does; not in lines of source

    @classmethod
    def from_options(cls, kind: Any, culprit: Any, match: Any) -> Expectation | None:
        if kind is None:
            if culprit is not None or match is not None:
                raise EmuError("culprit= and match= narrow expect=, which is missing")
            return None
        if kind not in KINDS:
            raise EmuError(f"expect= must be one of {', '.join(KINDS)}, not {kind!r}")
        if not isinstance(culprit, int | None):
            raise EmuError(f"culprit= must be a rank, not {culprit!r:.60}")
        try:
            return cls(kind, culprit, None if match is None else re.compile(match))
        except (re.error, TypeError) as error:
            raise EmuError(f"match={match!r:.60} is no regular expression: {error}") from None

    def is_met(self, findings: Sequence[Finding], raised: Mapping[int, bool]) -> bool:
        """Whether there is such a finding, and no other error.

        ``raised`` has the ranks that failed by an exception of their own, and whether that was the emulator's.
        """
        found = next(filter(self._fits, findings), None)
        if found is None:
            return False
        errors = [finding for finding in findings if finding.severity == "error"]
        if self.kind == "rank-failed":
            # Any typo makes a rank fail, so the test must say which exception of its own it means.
            is_meant = self.match is not None or all(raised.values())
            return is_meant and errors in ([], [found]) and raised.keys() <= set(found.culprits)
        kinds = {finding.kind for finding in errors}
        if self.kind in _MEMORY_ERRORS:  # whether a memory error also makes a rank fail depends on the run
            return kinds <= {self.kind, "rank-failed"}
        return kinds <= {self.kind} and not raised

    def _fits(self, finding: Finding) -> bool:
        if finding.kind != self.kind or (self.culprit is not None and self.culprit not in finding.culprits):
            return False
        return self.match is None or any(map(self.match.search, [finding.message, *(s.what for s in finding.sites)]))

    def describe_miss(self, findings: Sequence[Finding], *, a_rank_raised: bool) -> str:
        text = f"expected a finding of kind {self.kind!r}"
        if self.culprit is not None:
            text += f" with rank {self.culprit} at fault"
        if self.match:
            text += f" that matches {self.match.pattern!r}"
        text += f", but got {', '.join(finding.kind for finding in findings) or 'none'}"
        if self.kind == "rank-failed" and a_rank_raised and not self.match:
            text += ". If the exception below is meant, name it with match="
        return text
