"""The end of a rank that its own program has started."""

from __future__ import annotations

import functools
import os
import signal
import threading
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


def end_trace_at_sigterm(rank_context: RankContext) -> None:
    """That is how a pool ends its idle workers, and --check would lose what they have not yet written out."""
    sync_trace = rank_context.sync_trace

    def end(*_: object) -> None:
        if sync_trace and os.getpid() == rank_context.pid:
            sync_trace.end()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if sync_trace and is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, end)
