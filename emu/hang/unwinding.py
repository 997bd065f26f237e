"""Noticing that a blocked thread has an exception in flight. For the rank's agent."""

from __future__ import annotations

import ast
import contextlib
import linecache
import traceback

from emu.core.rank_context import RankContext
from emu.evidence.job_events import WaitId, add_job_event
from emu.evidence.wait_table import WaitTableCopy
from emu.hang.handler import describe_error
from emu.hang.stacks import users_frames


class ExceptionWatch:
    """Adds a job event for each wait that a thread makes in a ``finally``, an ``__exit__`` or an ``except``."""

    def __init__(self, rank_context: RankContext) -> None:
        self._rank_context = rank_context
        self._told: set[WaitId] = set()

    def look(self, table: WaitTableCopy) -> None:
        rank_context = self._rank_context
        waits = set()
        for slot in table.slots:
            error = rank_context.exceptions_in_flight.get(slot.index_)
            wait = WaitId(rank_context.rank, slot.index_, slot.turn)
            if error is not None and slot.wait:
                waits.add(wait)
                if wait not in self._told:
                    stack = users_frames(traceback.walk_tb(error.__traceback__))
                    what = describe_error(error)[:4000]
                    add_job_event(
                        rank_context.job, "in-flight", wait=wait, what=what, stack=stack, is_caught=_is_caught(error)
                    )
        self._told = waits


def _is_caught(error: BaseException) -> bool:
    """Whether the frame that it has reached is in an ``except`` that will not raise. Without the source, it may be."""
    if error.__traceback__ is None:
        return True
    frame = error.__traceback__.tb_frame
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        handlers = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.ExceptHandler) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
        ]
        return not tree.body or any(not isinstance(each.body[-1], ast.Raise) for each in handlers)
    return True
