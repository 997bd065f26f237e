"""The public stream: it checks arguments, and turns calls into tasks."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real

from emu.core.device_context import DeviceContext, Handle
from emu.errors import AclCode, EmuError
from emu.evidence.conditions import Until
from emu.evidence.wait_table import TimeoutSource
from emu.job.settings import check_timeout
from emu.job.task_types import TaskType
from emu.memory.buffer import Buffer, check_buffer, check_pair
from emu.memory.flag import Flag, FlagWait
from emu.memory.reduce import combiner
from emu.notify.event import Event, EventWait
from emu.notify.notify import Notify, NotifyRecord, NotifyWait
from emu.stream import tasks
from emu.stream.executor import StreamExecutor
from emu.stream.options import QosConfig, QosEngineType, QosStreamType, checked_attributes, describe_qos, timeout_of
from emu.stream.rdma import RdmaSend, WorkRequest


class Stream(Handle):
    """Tasks run in order on the stream's own thread, never in the call that enqueues them."""

    def __init__(
        self, device_context: DeviceContext, name: str, stop_on_failure: bool, on_destroy: Callable[[Stream], None]
    ) -> None:
        self.device_context = device_context
        self._rank_context = device_context.rank_context
        self._settings = device_context.rank_context.job.settings
        self._on_destroy = on_destroy
        self.executor = StreamExecutor(device_context, name, stop_on_failure=stop_on_failure)
        self._callbacks: StreamExecutor | None = None  # runs the non-blocking ones
        self._starting_callbacks = threading.Lock()

    @property
    def id(self) -> int:
        return self.executor.id

    @property
    def name(self) -> str | None:
        return self.executor.name or None

    @property
    def enabled(self) -> bool:
        """While false, the stream skips copies, reductions, RDMA, kernels and notify tasks as it reaches them."""
        return self.executor.enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self.executor.enabled = bool(enabled)

    def copy(self, dst: Buffer, src: Buffer) -> None:
        """Copy ``src`` to ``dst``, which has the same length and type."""
        site = self._enter()
        check_pair("copy", dst, src)
        self.executor.push(tasks.Copy(dst, src), site)

    def reduce(self, dst: Buffer, src: Buffer, op: str = "sum") -> None:
        """Combine ``src`` into ``dst``, element by element. Concurrent reductions lose no update."""
        site = self._enter()
        check_pair("reduce", dst, src)
        self.executor.push(tasks.Reduce(dst, src, combiner(op, dst.dtype)), site)

    def record(self, signal: Notify | Event) -> None:
        """Set a notify, or mark this point of the stream with an event."""
        site = self._enter()
        if isinstance(signal, Notify):
            signal._check()
            seconds = self._timeout(None, self._settings.notify_timeout)
            record = NotifyRecord(signal, site, seconds, TimeoutSource.NOTIFY, self.executor.recorder)
            self.executor.push(tasks.Blocking(TaskType.NOTIFY_RECORD, record), site)
        else:
            event = _event("record", signal).checked_state()
            kind = TaskType.RECORD if event.physical == self.device_context.physical else TaskType.MULTIDEV_RECORD
            self.executor.push(tasks.EventRecord(kind, event), site)

    def wait(self, signal: Notify | Event, timeout: float | None = None) -> None:
        """Hold the stream until a notify is set, and clear it; or until an event's latest record has run."""
        site = self._enter()
        is_notify = isinstance(signal, Notify)
        seconds = self._timeout(timeout, self._settings.notify_timeout if is_notify else math.inf)
        if isinstance(signal, Notify):
            signal._check()
            if signal.pool.physical != self.device_context.physical:
                raise EmuError(
                    f"{self.executor} is on device {self.device_context.device} and cannot wait on {signal!r}: "
                    "the owner waits, and importers record"
                )
            task = tasks.Blocking(
                TaskType.NOTIFY_WAIT,
                NotifyWait(signal, site, seconds, TimeoutSource.NOTIFY if timeout is None else TimeoutSource.CALLER),
            )
        else:
            task = tasks.Blocking(TaskType.WAIT, EventWait(_event("wait", signal).checked_state(), site, seconds))
        self.executor.push(task, site)

    def launch(
        self,
        kernel: Callable[..., object],
        reads: Iterable[Buffer] = (),
        writes: Iterable[Buffer] = (),
        *,
        attributes: Mapping[str, float] | None = None,
    ) -> None:
        """Run ``kernel(*reads, *writes)`` on NumPy views of the buffers. Those of ``reads`` are read-only."""
        site = self._enter()
        task = tasks.Kernel(kernel, _buffers("reads", reads), _buffers("writes", writes))
        task.name = self.name_of(kernel)
        if attributes is not None:
            checked = checked_attributes(attributes)
            task.timeout, task.trace_args = timeout_of(checked), self._rank_context.strings.intern_json(**checked)
        self.executor.push(task, site)

    def sleep(self, seconds: float) -> None:
        site = self._enter()
        if not (isinstance(seconds, Real) and 0 <= float(seconds) < math.inf):
            raise EmuError(f"sleep takes a finite number of seconds from 0, not {seconds!r:.60}")
        self.executor.push(tasks.Sleep(float(seconds)), site)

    def callback(self, function: Callable[[], object], blocking: bool = True) -> None:
        """Call ``function`` when the stream gets here. If not ``blocking``, the stream goes on meanwhile."""
        site = self._enter()
        task = tasks.Callback(function)
        task.name = self.name_of(function)
        if blocking:
            self.executor.push(task, site)
            return
        with self._starting_callbacks:
            if self._callbacks is None:
                self._check()
                self._callbacks = StreamExecutor(
                    self.device_context, f"callbacks of stream {self.id}", stop_on_failure=False, is_helper=True
                )
        self.executor.push(tasks.HandOver(task, self._callbacks), site)

    def rdma_send(self, request: WorkRequest) -> None:
        """Ring the doorbell for a posted request."""
        site = self._enter()
        self.executor.push(RdmaSend(request, self.device_context), site)

    def set_qos(
        self, config: QosConfig, stream_type: int = QosStreamType.STREAM_OTHERS, engine_type: int = QosEngineType.AI
    ) -> None:
        """Mark the tasks that are enqueued from now on, in traces. It shapes no bandwidth."""
        self._check()
        self.executor.qos = self._rank_context.strings.intern_json(qos=describe_qos(config, stream_type, engine_type))

    def query(self) -> bool:
        """Whether every task has finished."""
        self._check()
        drained = self.executor.is_drained
        if drained:
            self.executor.note_done()
        return drained

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the tasks enqueued so far have finished, and raise the first error among them."""
        executor = self.executor
        if executor.closed or self._rank_context.refusal:
            self._check()
        executor.drain(None, math.inf if timeout is None else check_timeout(timeout, math.inf))
        if executor.error or self._callbacks:
            raise_first(self.executors())

    def destroy(self, force: bool = False) -> None:
        """Finish the queued tasks, or with ``force`` drop them, and end the stream's thread."""
        self._check()
        site = self._enter()
        executors = self.executors()
        if any(self._rank_context.thread.actor is executor.actor for executor in executors):
            raise EmuError(f"a task of {self.executor} cannot destroy its own stream")
        if not force:
            drain_all(executors, site, math.inf)
        self._on_destroy(self)
        try:
            if not force:
                raise_first([executor for executor in executors if not executor.error_was_raised])
        finally:
            try:
                self.executor.close()
            finally:
                if self._callbacks:
                    self._callbacks.close()

    def push(self, task: tasks.Task) -> None:
        self.executor.push(task, self._enter())

    def wait_for_flag(self, flag: Flag, until: Until, wanted: int, timeout: float, *, clears: bool = False) -> None:
        wait = FlagWait(flag, until, wanted, self._enter(), self._timeout(timeout, math.inf), clears=clears)
        wait.name = self._rank_context.strings.intern(str(flag))
        self.executor.push(tasks.Blocking(TaskType.FLAG_WAIT, wait), wait.site)

    def _timeout(self, timeout: float | None, default: float) -> float:
        seconds = check_timeout(timeout, default)
        if seconds == 0:
            raise EmuError("a stream's wait needs a timeout above 0; math.inf means never")
        return math.inf if self._settings.timeouts_suspended else seconds

    def executors(self) -> list[StreamExecutor]:
        return [self.executor, self._callbacks] if self._callbacks else [self.executor]

    def _check(self) -> None:
        self._rank_context.check()
        if self.executor.closed:
            raise EmuError(f"{self.executor} was destroyed", AclCode.INVALID_HANDLE)

    def _enter(self) -> int:
        """Check the calling thread, and return the user's line."""
        rank_context = self._rank_context
        if rank_context.thread.device != self.device_context.device or rank_context.refusal:
            self.device_context.require_current(str(self.executor))
        return rank_context.strings.caller()

    def name_of(self, function: Callable[..., object]) -> int:
        if not callable(function):
            raise EmuError(f"expected a function, not {function!r:.60}")
        return self._rank_context.strings.intern(str(getattr(function, "__name__", type(function).__name__)))

    def __repr__(self) -> str:
        return f"<{self.executor} of device {self.device_context.device}>"


def drain_all(executors: Sequence[StreamExecutor], site: int, timeout: float) -> None:
    """Wait for several streams, within one timeout."""
    deadline = time.monotonic() + timeout
    for executor in executors:
        executor.drain(site, timeout)
        if executor.error and executor.error.code == AclCode.TASK_TIMEOUT and not executor.error_was_raised:
            return  # the others may be stuck behind the same thing
        timeout = max(0.0, deadline - time.monotonic())


def raise_first(executors: Sequence[StreamExecutor]) -> None:
    """Raise the earliest error of these streams. The others stay for the next synchronize."""
    failed = [executor for executor in executors if executor.error]
    if failed:
        min(failed, key=lambda executor: executor.failed_at).raise_error()


def _event(verb: str, signal: object) -> Event:
    if not isinstance(signal, Event):
        hint = "; open a key with dev.open_notify() or dev.open_event() first" if isinstance(signal, str) else ""
        raise EmuError(f"{verb} takes a Notify or an Event, not {type(signal).__name__}{hint}")
    return signal


def _buffers(argument: str, buffers: Iterable[Buffer]) -> list[Buffer]:
    if not isinstance(buffers, Iterable):
        raise EmuError(f"{argument}= takes a list of buffers, not {type(buffers).__name__}")
    listed = list(buffers)
    for buffer in listed:
        check_buffer(f"{argument}=", buffer)
    return listed
