"""The stub's ``stream_class``: a bounded task list and the worker that drains it.

The worker's semaphore is the trigger. Where the stub has one done semaphore, each waiting host thread brings its own,
so that none can take another's wake-up.
"""

from __future__ import annotations

import collections
import contextlib
import math
import threading
from collections.abc import Callable
from time import monotonic_ns

from emu.core.device_context import DeviceContext
from emu.core.waits import BACKSTOP
from emu.errors import AclCode, EmuError
from emu.evidence.job_events import add_job_event
from emu.evidence.task_log import QUEUE_DEPTH, StreamLabel, TaskLog, TaskLogCopy
from emu.evidence.wait_table import DONE, ENQUEUED, ERROR_SITE, ERROR_TEXT, TimeoutSource, WaitKind
from emu.ipc.semaphore import Semaphore
from emu.notify.pool import Recorder
from emu.stream.hurrying import Doze, has_signal_handlers
from emu.stream.progress import StreamWait
from emu.stream.tasks import Task
from emu.stream.worker import MIN_INTERVAL, STOP_COUNTER, Worker

_IDLE_STOP_COUNTER = 500 * STOP_COUNTER  # an idle worker is only ever slow to stop on a starved machine


class StreamExecutor(Worker):
    def __init__(
        self,
        device_context: DeviceContext,
        name: str,
        *,
        stop_on_failure: bool,
        is_helper: bool = False,
        block: tuple[int, int] = (-1, -1),
    ) -> None:
        """``block`` is which block it runs, of the kernels of which stream."""
        super().__init__()
        self.device_context = device_context
        self.rank_context = rank_context = device_context.rank_context
        self.id = next(rank_context.stream_ids)
        self.name = name
        self.recorder = Recorder(rank_context.job.id, rank_context.rank, self.id).pack()
        self.is_helper = is_helper  # it runs another stream's non-blocking callbacks, or its blocks
        self.block, self._parent = block
        self.hardware: object = None  # a block's
        self.qos = 0  # a note for each task
        self._blocks: list[StreamExecutor] = []
        self.has_heard: object = None  # under --check: the last enqueuer, and how much it had done
        self.enabled = True
        self.stop_on_failure = stop_on_failure
        self.error: EmuError | None = None  # the first that was not yet raised; for good, if stop_on_failure
        self.error_was_raised = False
        self.failed_at = 0
        self.on_failure: Callable[[EmuError], None] = lambda _: None
        self.closed = False
        self._drop_until = 0  # tasks before this position were aborted
        self._tasks: collections.deque[Task] = collections.deque()
        self._enqueueing = threading.RLock()
        self._idle = self._last_can_hurry = False
        self._doze = Doze()
        self._running = threading.RLock()  # held by the thread that runs tasks
        self._sleepers: dict[Semaphore, int] = {}  # who waits for how many tasks to be done
        self.actor = rank_context.wait_table.take()
        self.counts = self.actor.words
        self.uid = rank_context.new_uid()
        self._label = label = StreamLabel(
            rank_context.rank, self.id, device_context.device, rank_context.strings.intern(name)
        )
        self._log: TaskLog | None = None
        try:
            self._log = TaskLog(self.uid, label, rank_context.job.settings.spill)
            self.start(str(self))
        except EmuError:
            self._release()
            raise
        if rank_context.sync_trace and self.block < 0:
            rank_context.sync_trace.created(
                rank_context.strings.caller(), "stream", self.id, name, device_context.device
            )

    def __str__(self) -> str:
        return f"stream {self.id}" + (f" {self.name!r}" if self.name else "")

    # Called by host threads.

    def push(self, task: Task, site: int, timeout: float = math.inf) -> None:
        task.site = site
        if self.rank_context.interpose:
            task = self.rank_context.interpose(task, self)
        try:
            while not self._append(task, site):
                self._await_room(site, timeout)
        finally:
            self._last_can_hurry = task.can_hurry
            if task.can_hurry and (doze := self._doze).is_on:
                doze.unnoticed_since = doze.unnoticed_since or monotonic_ns()
            elif self._idle:
                self._idle = False
                self.actor.semaphore.give()

    def _append(self, task: Task, site: int) -> bool:
        counts = self.counts
        with self._enqueueing:
            if self.closed or self._log is None:
                raise EmuError(f"{self} was destroyed", AclCode.INVALID_HANDLE)
            if self.stop_on_failure and self.error:
                self.raise_error()
            position = counts[ENQUEUED]
            if position - counts[DONE] >= QUEUE_DEPTH:
                return False
            self._log.enqueued(
                position, task.ident, task.nbytes, next(self.rank_context.task_ids) & 0xFFFFFFFF, task.type, site,
                task.name, task.trace_args, self.qos,
            )  # fmt: skip
            task.accept(self)
            # No call comes between these two, so no KeyboardInterrupt can either.
            counts[ENQUEUED] += 1
            self._tasks += (task,)
            return True

    def _await_room(self, site: int, timeout: float) -> None:
        if self.rank_context.thread.actor is self.actor:
            raise EmuError(f"a task of {self} cannot wait for room in its own queue of {QUEUE_DEPTH} tasks")
        if self._doze.is_on:
            self.actor.semaphore.give()
        room = StreamWait(self, WaitKind.QUEUE, self.counts[ENQUEUED] + 1 - QUEUE_DEPTH, site, timeout)
        room.timeout_source, dropped = (
            TimeoutSource.CALLER if timeout == math.inf else TimeoutSource.HCOMM,
            self._drop_until,
        )
        self.rank_context.block(room)
        if self._drop_until != dropped:
            raise EmuError(f"{self} dropped its tasks while this call waited for room", AclCode.STREAM_ABORT)

    @property
    def is_drained(self) -> bool:
        return self.closed or self.counts[DONE] == self.counts[ENQUEUED]

    def drain(self, site: int | None = None, timeout: float = math.inf) -> None:
        """Wait for the tasks enqueued so far. The site is by default the caller's."""
        if self._running._is_owned() and not self.closed:  # type: ignore[attr-defined]
            raise EmuError(f"a task of {self}, or code that has interrupted one, cannot wait for its own stream")
        count = self.counts[ENQUEUED]
        if self._last_can_hurry and self._tasks and timeout == math.inf and not has_signal_handlers():
            self._hurry(count)
        if not self.closed and self.counts[DONE] < count:
            if self._doze.is_on:
                self.actor.semaphore.give()
            site = self.rank_context.strings.caller() if site is None else site
            self.rank_context.block(StreamWait(self, WaitKind.STREAM, count, site, timeout))
        if self.rank_context.sync_trace:
            self.note_done()

    def describe_unfinished(self) -> str:
        tasks = [] if self.closed else list(self._tasks)
        line = tasks and self.rank_context.strings.line(tasks[0].site)
        return f"{self} has {len(tasks)} unfinished task{'s' * (len(tasks) > 1)}" * bool(
            tasks
        ) + f", from {line}" * bool(line)

    def note_done(self) -> None:
        """This thread now comes after the tasks that have run."""
        if self.rank_context.sync_trace:
            self.rank_context.sync_trace.join(self.id)

    def _hurry(self, count: int) -> None:
        """Run the next tasks on this thread, which would only sleep, if the worker has not begun."""
        doze, tasks, log = self._doze, self._tasks, self._log
        doze.hurried += 1
        try:
            if not self._running.acquire(False):  # inside the try, since Ctrl-C can come right after it
                return
            doze.unnoticed_since = 0
            while (
                tasks
                and log
                and self.counts[DONE] < count
                and self.enabled
                and not (self.error or self.closed or self.actor.interruption)
            ):
                started = monotonic_ns()
                if not tasks[0].hurry():
                    break
                self._finish(log, started, 0, 0)
        finally:
            try:  # noqa: SIM105 (suppress() runs Python code, in which it can come too)
                self._running.release()
            except RuntimeError:
                pass
            if tasks:
                self.actor.semaphore.give()

    def raise_error(self) -> None:
        error = self.error
        if error:
            self.counts[ERROR_TEXT] = 0
            if self.stop_on_failure:
                self.error_was_raised = True
            else:
                self.error = None
            if error.verdict:
                add_job_event(self.rank_context.job, "raised", verdict=error.verdict)
            raise error

    def drop_tasks(self, cause: EmuError) -> None:
        """Have the worker drop the tasks enqueued so far, and end the wait of the current one with ``cause``."""
        with self._enqueueing:
            if not self.is_drained:
                self._drop_until = self.counts[ENQUEUED]
                self.actor.interrupt(cause)
                self.actor.semaphore.give()

    def close(self) -> None:
        """Drop whatever is still queued, and end the worker."""
        with self._enqueueing:
            busy, self.closed = self.counts[DONE] != self.counts[ENQUEUED], True
        if self.rank_context.sync_trace:
            self.rank_context.sync_trace.ended("stream", self.id)
        self.stop(5 * STOP_COUNTER if busy else _IDLE_STOP_COUNTER)
        self.note_done()

    def pre_start(self) -> None:
        self.interval = MIN_INTERVAL

    def pre_stop(self) -> None:
        with self._enqueueing:  # or the worker could end, and its actor go to another thread, halfway through
            if self._log:
                self.interval = 0
                self.actor.interrupt(EmuError(f"{self} was destroyed", AclCode.STREAM_ABORT))
                self.actor.semaphore.give()

    # Called by the worker.

    def handler(self) -> None:
        assert self._log
        thread, actor, tasks, doze = self.rank_context.thread, self.actor, self._tasks, self._doze
        thread.actor, thread.device = actor, self.device_context.device
        if self.rank_context.sync_trace:
            self.rank_context.sync_trace.thread.actor = self.id
        actor.introduce(
            self.id, self.device_context.device, self._label.name, self.uid.serial, self.block, self._parent
        )
        while self.interval or tasks:
            doze.plan()
            self._idle = True  # before looking, so that whoever adds a task after that rings
            if tasks and self._running.acquire(blocking=False):
                self._idle = False
                doze.take_over()
                while tasks:
                    self._run_head(self._log)
                self._running.release()
            elif self.interval or tasks:  # a thread that is hurrying them rings if it leaves any
                actor.semaphore.sleep(doze.nap if doze.is_on else BACKSTOP)
        thread.actor = None
        for block in self._blocks:
            with contextlib.suppress(EmuError):  # it is in a kernel, and ends when that returns
                block.close()
        self._release()

    def blocks(self, count: int) -> list[StreamExecutor]:
        """The helpers that run this stream's kernels."""
        for index in range(len(self._blocks), count):
            name = f"block {index} of stream {self.id}"
            self._blocks.append(
                StreamExecutor(self.device_context, name, stop_on_failure=False, is_helper=True, block=(index, self.id))
            )
        return self._blocks[:count]

    def current_task_id(self) -> int:
        entry = TaskLogCopy.read(self.uid).entry(self.counts[DONE])
        return entry.task_id if entry else 0

    def _run_head(self, log: TaskLog) -> None:
        task = self._tasks[0]
        ordinal = code = 0
        started = monotonic_ns()
        try:
            if self.actor.interruption and self._drop_until:
                self._resume_after_drop()
            if not self.interval or (self.stop_on_failure and self.error) or self.counts[DONE] < self._drop_until:
                code = AclCode.STREAM_ABORT
                task.discard()
            elif task.moves_data and not self.enabled:
                task.discard()
            else:
                ordinal = task.run(self) or 0
        except Exception as error:
            code = self._fail(task, error)
        del task  # its buffers can be collected by the time synchronize returns
        self._finish(log, started, ordinal, code)

    def _resume_after_drop(self) -> None:
        with self._enqueueing:
            if self.interval and self.counts[DONE] >= self._drop_until:
                self.actor.interruption = None

    def _finish(self, log: TaskLog, started: int, ordinal: int, code: int) -> None:
        counts = self.counts
        done = counts[DONE]
        log.finished(done, started, ordinal, code)
        del self._tasks[0]
        counts[DONE] = done = done + 1
        if self._sleepers and (code or done in self._sleepers.values()):
            for semaphore, target in self._sleepers.copy().items():
                if target <= done or code:
                    self._sleepers.pop(semaphore, None)
                    semaphore.give()

    def _fail(self, task: Task, cause: Exception) -> int:
        known = isinstance(cause, EmuError)
        line = self.rank_context.strings.line(task.site)
        error = EmuError(
            f"{task.type.name.lower().replace('_', ' ')}{f' from {line}' if line else ''} failed on rank "
            f"{self.rank_context.rank}, {self}: {cause if known else repr(cause)}",
            AclCode.INTERNAL_ERROR,
        )
        vars(error).update(vars(cause) if known else {})
        error.__cause__ = cause.__cause__ if known else cause
        error.failed_task = (self.device_context.device, self.id, line)
        if not self.error:
            self.counts[ERROR_SITE] = task.site
            self.counts[ERROR_TEXT] = self.rank_context.strings.intern(str(cause).partition("\n")[0][:200])
            self.failed_at, self.error = monotonic_ns(), error
        self.on_failure(error)
        return error.code

    def _release(self) -> None:
        with self._enqueueing:
            if self._log:
                self._log.remove(self.counts[ENQUEUED])
            self._log = None
            self.counts = memoryview(bytearray(self.counts)).cast("Q")  # waiters may still read them
            self.rank_context.wait_table.give_back(self.actor)
