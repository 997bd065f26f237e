"""The end of a rank that its own program has forked."""

from __future__ import annotations

import functools
import os
import time
from typing import NoReturn

from emu.core.rank_context import RankContext
from emu.job.job import RankWord


def record_exit_status(rank_context: RankContext) -> None:
    """A forked process ends with ``os._exit``, and only its parent would learn the status."""
    end = os._exit

    @functools.wraps(end)
    def record_and_exit(status: int) -> NoReturn:
        if os.getpid() == rank_context.pid and isinstance(status, int):
            if rank_context.sync_trace and not rank_context.refusal:
                rank_context.sync_trace.end()
            rank_context.row[RankWord.WAIT_STATUS] = (status & 0xFF) << 8
            rank_context.row[RankWord.ENDED_AT] = time.monotonic_ns()
        end(status)

    os._exit = record_and_exit
