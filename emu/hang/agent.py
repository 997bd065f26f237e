"""The thread that speaks for a rank while the program's own threads are blocked or busy."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Collection
from types import FrameType

from emu.core import safepoints
from emu.core.prompter import Prompter
from emu.core.rank_context import RankContext
from emu.errors import EmuError
from emu.hang import census, dump, native
from emu.hang.handler import publish, record_failure, turn_to_diagnose
from emu.hang.stacks import current_frames, free_threads, publish_stacks
from emu.hang.stalls import StallWatch
from emu.hang.unwinding import ExceptionWatch
from emu.hang.watchdog import Watchdog
from emu.ipc import libc
from emu.ipc.semaphore import Semaphore
from emu.job.job import Job, JobWord, RankWord
from emu.report.text import plain
from emu.stream.worker import STOP_COUNTER, EmulatorThread, Worker

_QUICK_TICK = 0.005  # seconds, while the program leaves its deferred work to the agent
_DORMANT_TICK = 2.0
_LONG_TIMEOUT = 10.0  # seconds; beside such a timeout, a stop that a dormant agent misses does not matter
_SLEEPER_ANSWERS_WITHIN = 0.02


class RankAgent(Worker):
    """The one thread that looks after a rank as a whole.

    At each tick it keeps the rank's clock, times its waits, and prompts its deferred work. When another process wakes
    it, it counts the program's threads and lists their stacks. Without a launcher, it also watches the job for hangs.
    ``bystanders`` are threads that are known never to use this rank.
    """

    def __init__(self, rank_context: RankContext, bystanders: Collection[int] = ()) -> None:
        super().__init__()
        self._rank_context = rank_context
        self._bystanders = bystanders
        self._semaphore = Semaphore.create(rank_context.new_uid())
        self._prompter = Prompter()
        self._stalls = StallWatch(rank_context, self._nap)
        self._exceptions = ExceptionWatch(rank_context)
        self._watchdog: Watchdog | None = None
        self.start("emu agent")
        rank_context.row[RankWord.AGENT] = self._semaphore.uid.serial

    def pre_start(self) -> None:
        """``interval`` is the time between two looks at the job."""
        job = self._rank_context.job
        if not job.launcher_pid:
            self.interval = 0.1 + job.size / 500
        else:  # the kernel ends the launcher's own children with it, but their children have to look
            self.interval = 60 if job.launcher_pid == os.getppid() else 0.5

    def handler(self) -> None:
        rank_context = self._rank_context
        job = rank_context.job
        _stop_tracing()
        tick = slow_tick = 0.05 + job.size / 1000
        next_look = time.monotonic() + self.interval
        while self.interval:
            if tick < slow_tick or not self._sleep_while_blocked(slow_tick):
                self._nap(tick)
            dump.check_descriptor()
            self._fail_if_refused()
            self._stalls.look()
            if native.only_our_threads_are_left():  # without them, the process would have ended
                threading.Thread(target=libc.blocking.exit, args=(0,), name="emu exit").start()
            tick = min(2 * tick, slow_tick)
            # Explaining a timeout takes many objects for a moment. To collect for that would change what it sees.
            if not rank_context.explaining and self._prompter.prompt(other_threads_run=_count_program_threads() > 1):
                tick = _QUICK_TICK
            if self.interval and time.monotonic() >= next_look:
                if not job.launcher_pid:
                    self._watch()
                elif not job.launcher_is_alive():
                    os.kill(os.getpid(), signal.SIGKILL)
                next_look = time.monotonic() + self.interval - slow_tick / 2
        self._stalls.end()
        rank_context.clock.tick(math.inf)

    def pre_stop(self) -> None:
        self.interval = 0
        self._semaphore.give()

    def end(self) -> None:
        self.stop(100 * STOP_COUNTER)

    def _fail_if_refused(self) -> None:
        """A process that came later has shown that our peers may be of another job."""
        rank_context = self._rank_context
        refusal = next(filter(None, map(Job.refusal, rank_context.seats)), "")
        if refusal and not rank_context.refusal:
            if not rank_context.job.launcher_pid:
                os.write(2, os.fsencode(f"emu: {plain(refusal)}\n"))
            record_failure(rank_context, EmuError(refusal))
            rank_context.leave(failed=True, reason=refusal)
            self.interval = 0

    def _nap(self, seconds: float) -> None:
        self._rank_context.clock.tick(seconds)
        if self._semaphore.take(seconds):
            self._answer()

    def _sleep_while_blocked(self, blocked_for: float) -> bool:
        """A rank in which nothing runs needs few ticks. The first wait to end wakes us. False if something runs."""
        rank_context = self._rank_context
        if not safepoints.sleepers or len(safepoints.sleepers) < _count_program_threads():
            return False
        rank_context.dormant_agent = self._semaphore  # before the look, so that no wait can end unseen
        table = rank_context.wait_table.copy()
        if (
            not table.looks_blocked(time.monotonic_ns() - blocked_for * 1e9)
            or any(slot.wait.timeout < _LONG_TIMEOUT for slot in table.slots if slot.wait)
            or safepoints.has_finished_tasks()
        ):
            rank_context.dormant_agent = None
            return False
        seconds = min(_DORMANT_TICK, self.interval, self._stalls.seconds_until_due)
        rank_context.clock.tick(seconds)
        if self._semaphore.take(seconds) and rank_context.dormant_agent:  # woken by another process, not by a wait
            self._answer()
        rank_context.dormant_agent = None
        return True

    def _answer(self) -> None:
        if self.interval:
            with contextlib.suppress(EmuError):  # a full /dev/shm must not end this thread
                self._let_sleepers_catch_up()
                self._take_census()

    def _let_sleepers_catch_up(self) -> None:
        """Deferred work may run the program's code, so the rank is not blocked until that is done."""
        if not _sleepers_have_work():
            return
        sleepers = list(safepoints.sleepers.values())
        for actor in sleepers:
            actor.wake()
        deadline = time.monotonic() + _SLEEPER_ANSWERS_WITHIN
        while time.monotonic() < deadline and (_sleepers_have_work() or not all(each.is_waiting for each in sleepers)):
            time.sleep(0.001)

    def _take_census(self) -> None:
        rank_context = self._rank_context
        request = rank_context.job.words[JobWord.STACK_REQUEST]
        table = rank_context.wait_table.copy()
        frames = current_frames()
        try:
            free = free_threads(table, frames, self._bystanders)
            natives = native.free_threads(frames) if native.NativeProgram.is_compiled else {}
            count = len(free) + len(natives)
            if all_are_parked := bool(count) and census.are_all_parked(table, free):
                count = 0
            count += _sleepers_have_work() or (not count and census.handler_may_run(table))
            self._exceptions.look(table)
            # If the table has changed meanwhile, the fingerprint will not match it, and nobody will use the count.
            rank_context.wait_table.publish_census(
                table.fingerprint, count, census.traits(all_are_parked=all_are_parked)
            )
            if rank_context.row[RankWord.STACK_ANSWER] != request:
                if rank_context.sync_trace:  # the job may be about to be ended
                    rank_context.sync_trace.flush()
                publish_stacks(rank_context, frames, free, natives)
                rank_context.row[RankWord.STACK_ANSWER] = request
        finally:
            _let_go_of(frames)

    def _watch(self) -> None:
        job = self._rank_context.job
        watchdog = self._watchdog = self._watchdog or Watchdog(job, self._nap)
        now = time.monotonic_ns()
        if now - job.words[JobWord.LAST_WATCH] < 0.9e9 * watchdog.interval:
            return
        if any(slot.wait for slot in self._rank_context.wait_table.copy().slots):
            job.words[JobWord.LAST_WATCH] = now
            with contextlib.suppress(EmuError), turn_to_diagnose(job) as ours:
                if ours and (verdict := watchdog.check()) and verdict.stuck:
                    publish(watchdog, verdict, proved=True)


def _stop_tracing() -> None:
    """In Python 3.11, a traced thread spins while a signal waits for the main thread, until another wants the GIL.

    The agent's ticks end such a spin in other threads. Nothing would end its own while the main thread awaits it.
    """
    if sys.version_info[:2] == (3, 11):
        sys.settrace(None)
        sys.setprofile(None)


def _count_program_threads() -> int:
    return sum(not isinstance(thread, EmulatorThread) for thread in threading.enumerate())


def _sleepers_have_work() -> bool:
    return bool(safepoints.sleepers) and (safepoints.has_finished_tasks() or safepoints.has_signals())


def _let_go_of(frames: dict[int, FrameType]) -> None:
    """If a frame has returned while we held it, we are the last to hold its variables, and must not drop them."""
    del frames[threading.get_ident()]
    for ident in list(frames):
        if sys.getrefcount(frames[ident]) > 2:  # the dict's reference, the argument's, and the running thread's
            del frames[ident]
        else:
            safepoints.drop_after_a_wait((safepoints.NO_STREAM, frames.pop(ident)))
