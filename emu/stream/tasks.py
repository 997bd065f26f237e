"""What a stream can be asked to do. Arguments are checked before a task is made."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from emu.errors import AclCode, EmuError
from emu.evidence.sync_trace import READ, REDUCE, WRITE, SyncTrace
from emu.job.task_types import TaskType
from emu.memory import buffer
from emu.memory.buffer import Buffer
from emu.memory.flag import Flag, FlagWait
from emu.memory.reduce import Combine
from emu.notify.event import EventWait, SharedEvent, Ticket
from emu.notify.notify import NotifyRecord, NotifyWait

if TYPE_CHECKING:
    from emu.stream.executor import StreamExecutor


class Task:
    """The fields are those that the task log keeps."""

    type: TaskType
    site = 0
    name = 0
    trace_args = 0
    ident = 0
    nbytes = 0
    moves_data = False  # or signals a notify; a disabled stream skips these
    can_hurry = False

    def hurry(self) -> bool:
        """On a thread that is synchronizing: do what takes no sleep. Unless that finishes it, ``run`` follows."""
        return False

    def accept(self, executor: StreamExecutor) -> None:
        """Called once the task is sure of its place in the queue, in queue order."""

    def run(self, executor: StreamExecutor) -> int | None:
        """Do it. A record or a wait returns the ordinal that pairs it with its counterpart."""
        raise NotImplementedError

    def discard(self) -> None:
        """Called instead of ``run``."""

    def before(self, sync_trace: SyncTrace) -> None:
        """Under --check: note its accesses, and what it releases."""

    def after(self, sync_trace: SyncTrace) -> None:
        """And once it has succeeded, what it has acquired."""


class Wrapper(Task):
    """Stands in for a task, and looks the same in the log."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.type, self.site, self.name, self.ident = task.type, task.site, task.name, task.ident
        self.nbytes, self.moves_data, self.trace_args = task.nbytes, task.moves_data, task.trace_args

    def accept(self, executor: StreamExecutor) -> None:
        self.task.site = self.site
        self.task.accept(executor)

    def discard(self) -> None:
        self.task.discard()


class Copy(Task):
    type = TaskType.MEMCPY
    moves_data = True

    def __init__(self, dst: Buffer, src: Buffer) -> None:
        self._dst, self._src, self.nbytes = dst, src, src.nbytes

    def run(self, executor: StreamExecutor) -> None:
        buffer.copy(self._dst, self._src)

    def before(self, sync_trace: SyncTrace) -> None:
        sync_trace.access(self.site, "a copy", (self._src.trace_range(READ), self._dst.trace_range(WRITE)))


class Reduce(Task):
    type = TaskType.REDUCE
    moves_data = True

    def __init__(self, dst: Buffer, src: Buffer, combine: Combine) -> None:
        self._dst, self._src, self._combine, self.nbytes = dst, src, combine, src.nbytes

    def run(self, executor: StreamExecutor) -> None:
        buffer.reduce(self._dst, self._src, self._combine, self.site)

    def before(self, sync_trace: SyncTrace) -> None:
        sync_trace.access(self.site, "a reduction", (self._src.trace_range(READ), self._dst.trace_range(REDUCE)))


class Fill(Task):
    type = TaskType.MEMSET
    moves_data = True

    def __init__(self, dst: Buffer, value: int) -> None:
        self._dst, self._value, self.nbytes = dst, value, dst.nbytes

    def run(self, executor: StreamExecutor) -> None:
        self._dst.checked_array().fill(self._value)
        buffer.finish([self._dst])

    def before(self, sync_trace: SyncTrace) -> None:
        sync_trace.access(self.site, "a memset", (self._dst.trace_range(WRITE),))


class FlagWrite(Task):
    type = TaskType.FLAG_WRITE
    moves_data = True

    def __init__(self, flag: Flag, change: Callable[[int], int], *, releases: bool = True) -> None:
        self._flag, self._change = flag, change
        self.ident, self.name = flag.ident * releases, flag.rank_context.strings.intern(str(flag))

    def run(self, executor: StreamExecutor) -> None:
        self._flag.update(self._change, self.site)


class Blocking(Task):
    """A notify record, or a wait on a notify, an event or a flag."""

    def __init__(self, kind: TaskType, wait: NotifyRecord | NotifyWait | EventWait | FlagWait) -> None:
        self.type, self._wait, self.name, self.ident = kind, wait, wait.name, wait.ident
        self.moves_data = kind != TaskType.WAIT

    def run(self, executor: StreamExecutor) -> int:
        executor.rank_context.block(self._wait)
        return self._wait.ordinal

    def before(self, sync_trace: SyncTrace) -> None:
        self._wait.before(sync_trace)

    def after(self, sync_trace: SyncTrace) -> None:
        self._wait.after(sync_trace)


class EventRecord(Task):
    _ticket: Ticket

    def __init__(self, kind: TaskType, event: SharedEvent) -> None:
        self.type, self._event, self.name, self.ident = kind, event, event.name_id, event.ident

    def accept(self, executor: StreamExecutor) -> None:
        self._ticket = self._event.issue(executor.recorder)

    def run(self, executor: StreamExecutor) -> int:
        self._event.complete(self._ticket)
        return self._ticket.ordinal

    def discard(self) -> None:
        self._event.complete(self._ticket, dropped=True)


class Sleep(Task):
    type = TaskType.USLEEP

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def run(self, executor: StreamExecutor) -> None:
        # Not a wait: it needs nobody, so the stream counts as running.
        deadline = time.monotonic() + self._seconds
        while (left := deadline - time.monotonic()) > 0:
            if executor.actor.interruption:
                raise executor.actor.interruption
            executor.actor.semaphore.take(left)


class Kernel(Task):
    type = TaskType.KERNEL
    moves_data = True
    timeout = math.inf  # host code cannot be stopped, so this is judged when it returns

    def __init__(self, function: Callable[..., object], reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        self._function, self._reads, self._writes = function, reads, writes

    def run(self, executor: StreamExecutor) -> None:
        reads = list(map(buffer.read_only, self._reads))
        started = time.monotonic()
        call_user_code(
            self._function, [*reads, *(each.checked_array().view() for each in self._writes)], AclCode.AICORE_EXCEPTION
        )
        buffer.finish(self._writes, self._reads)
        if (seconds := time.monotonic() - started) > self.timeout:
            raise EmuError(
                f"it ran for {seconds:.3g} s, past its timeout of {self.timeout:g} s", AclCode.AICORE_TIMEOUT
            )

    def before(self, sync_trace: SyncTrace) -> None:
        ranges = [each.trace_range(READ) for each in self._reads] + [each.trace_range(WRITE) for each in self._writes]
        sync_trace.access(self.site, "a kernel", ranges)


class Callback(Task):
    type = TaskType.CALLBACK_FUNC

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def run(self, executor: StreamExecutor) -> None:
        call_user_code(self._function, [], AclCode.INTERNAL_ERROR)


class HandOver(Task):
    """A non-blocking task: when the stream reaches it, it moves to the queue of another thread."""

    type = TaskType.CALLBACK_FUNC

    def __init__(self, task: Task, to: StreamExecutor) -> None:
        self._task, self._to, self.name = task, to, task.name
        if task.type != self.type:
            self.name = to.rank_context.strings.intern(f"start {task.type.name.lower()}")

    def run(self, executor: StreamExecutor) -> None:
        self._to.push(self._task, self.site)


def call_user_code(function: Callable[..., object], arguments: Sequence[object], code: AclCode) -> None:
    try:
        function(*arguments)
    except EmuError:
        raise
    except BaseException as error:  # SystemExit too: it must not end the worker
        raise EmuError(f"it raised {type(error).__name__}: {error}", code) from error
