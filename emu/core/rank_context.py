"""This process as one rank of a job, and the one function in which it blocks."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any, ClassVar, Protocol

from emu.core.faults import ArmedFaults
from emu.core.waits import LockWait, Wait
from emu.errors import AclCode, EmuError
from emu.evidence.job_events import add_job_event
from emu.evidence.strings import StringTable
from emu.evidence.sync_trace import SyncTrace
from emu.evidence.wait_table import ActorSlot, WaitTable
from emu.ipc import libc
from emu.ipc.mutex import Mutex
from emu.ipc.names import UidSource
from emu.job.job import Job, Row, Shared, State

_YIELD_NS = 100_000
_VERDICTS = int(Shared.VERDICTS)


class HangHook(Protocol):
    """The hook through which waits are diagnosed."""

    def verdict(self, actor: ActorSlot, wait: Wait) -> EmuError | None:
        """The error to end the actor's posted wait with, if it was found unable to finish."""

    def timed_out(self, actor: ActorSlot, wait: Wait) -> EmuError | None:
        """Explain why a stream's posted wait expired. None if it was signalled in the meantime."""

    def recall(self, error: EmuError) -> EmuError:
        """``error``, with the findings of the verdict that it names."""


class _NoHangHook:
    def recall(self, error: EmuError) -> EmuError:
        return error

    def verdict(self, actor: ActorSlot, wait: Wait) -> EmuError | None:
        return None

    def timed_out(self, actor: ActorSlot, wait: Wait) -> EmuError:
        return wait.expired()


class _ThreadState(threading.local):
    actor: ActorSlot | None = None  # on a stream's worker
    device: int | None = None


class RankContext:
    _all: ClassVar[weakref.WeakSet[RankContext]] = weakref.WeakSet()

    def __init__(self, job: Job, rank: int) -> None:
        job.claim(rank)
        self.job = job
        self.rank = rank
        self.server = job.topology.placements[rank].server
        self.pid = os.getpid()
        self.row = job.row(rank)
        self.new_uid = UidSource(job.id, rank)
        self.strings = StringTable(job.file(f"strings-{rank}"))
        try:
            self.wait_table = WaitTable(job.file(f"waits-{rank}"), self.new_uid)
        except EmuError:
            job.space.leave()
            raise
        self.hang_handler: HangHook = _NoHangHook()
        self.faults = ArmedFaults(rank, lambda spec: add_job_event(job, "fault-fired", spec=spec, rank=rank))
        self.interpose: Callable[[Any, Any], Any] | None = None  # given each task and its stream, returns a task
        self.sync_trace = SyncTrace(job.settings.sync_trace, rank) if job.settings.sync_trace else None
        self.thread = _ThreadState()
        self.stream_ids = itertools.count()
        self.task_ids = itertools.count()
        self.ends_with_process = False  # its threads cannot keep that alive, as Python's do
        self.refusal = ""  # why this process can no longer use its handles
        self._idents = itertools.count(int.from_bytes(os.urandom(7), "little") + 1)
        self._all.add(self)
        self.row[Row.STATE] = State.JOINED

    def new_ident(self) -> int:
        """A number for a notify or an event, which no other in any job has."""
        return next(self._idents)

    def check(self) -> None:
        if self.refusal:
            raise EmuError(self.refusal, AclCode.INVALID_HANDLE)

    def block(self, wait: Wait) -> None:
        """Wait. Every wait of the emulator comes here, so each shows on the board and can time out or be ended."""
        own = self.thread.actor
        actor = own or self.wait_table.take()
        try:
            if wait.looks_blocked():
                _yield_briefly(actor, wait)
            if not wait.attempt(actor.semaphore):
                if own is None:
                    actor.introduce()
                self._sleep(actor, wait)
        except BaseException:
            wait.abandon(actor.semaphore)
            raise
        finally:
            if own is None:
                self.wait_table.give_back(actor)

    def _sleep(self, actor: ActorSlot, wait: Wait) -> None:
        words = self.job.words
        verdicts = words[_VERDICTS]
        since = monotonic_ns()
        left = timeout = wait.timeout
        is_task = wait.code == AclCode.TASK_TIMEOUT
        posted = -1
        try:
            while True:
                if posted != wait.target:
                    # Posting only on a change lets observers tell "still the same wait" from the board alone.
                    posted = wait.target
                    semaphore = actor.sleeps_on = wait.shared_semaphore or actor.semaphore
                    actor.post(
                        since, timeout, wait.kind, is_task, wait.timeout_source, wait.site, wait.name, wait.ident,
                        posted, wait.value, wait.offset, *wait.home, wait.index, *semaphore.uid,
                    )  # fmt: skip
                if actor.interruption:
                    raise actor.interruption
                semaphore.sleep(min(left, wait.backstop if posted else wait.retry))
                if words[_VERDICTS] != verdicts:
                    # Before the attempt: a peer that fails on the same verdict goes on, and may release us.
                    verdicts = words[_VERDICTS]
                    if error := self.hang_handler.verdict(actor, wait):
                        raise error
                if wait.attempt(actor.semaphore):
                    return
                left = timeout - (monotonic_ns() - since) / 1e9
                if left <= 0 and (
                    error := self.hang_handler.timed_out(actor, wait)
                    if is_task or wait.timeout_source
                    else wait.expired()
                ):
                    if wait.abandon(actor.semaphore):
                        return
                    raise error
        finally:
            actor.clear()

    @contextlib.contextmanager
    def holding(self, mutex: Mutex, site: int = 0) -> Iterator[None]:
        try:
            if not mutex.take(0):
                self.lock(mutex, site)
            yield
        finally:
            mutex.give_if_held()

    def lock(self, mutex: Mutex, site: int) -> None:
        """Take a mutex that was found busy."""
        self.block(LockWait(mutex, site))

    def leave(self, *, failed: bool = False) -> None:
        """Stop being the rank. Mappings stay valid, here and in importers."""
        if not self.refusal:
            self.refusal = f"rank {self.rank} has left its job"
            if self.sync_trace:
                self.sync_trace.end()
            self.row[Row.LEFT_AT] = time.monotonic_ns()
            self.row[Row.STATE] = State.FAILED if failed else State.LEFT
            if not (
                self.job.launcher_pid or self.ends_with_process
            ):  # nobody else would end them, and they keep the process alive
                self.wait_table.interrupt_hosts(EmuError(self.refusal, AclCode.INVALID_HANDLE))
            self.job.space.leave()


def _yield_briefly(actor: ActorSlot, wait: Wait) -> None:
    """Put off sleeping for a moment: a peer's answer often comes sooner than the kernel could wake us.

    On a busy machine a yield costs a whole time slice, so each failure doubles the number of waits that skip this.
    """
    if actor.yields_to_skip:
        actor.yields_to_skip -= 1
        return
    deadline = monotonic_ns() + _YIELD_NS
    while True:
        libc.sched_yield()
        if monotonic_ns() > deadline:
            actor.yields_failed = min(actor.yields_failed + 1, 8)
            actor.yields_to_skip = (1 << actor.yields_failed) - 1
            return
        if not wait.looks_blocked():
            actor.yields_failed = 0
            return


def _disown_in_child() -> None:
    for rank_context in RankContext._all:
        rank_context.refusal = (
            f"this process was forked from rank {rank_context.rank}, and cannot use its devices, streams or buffers"
        )


os.register_at_fork(after_in_child=_disown_in_child)
