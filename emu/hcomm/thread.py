"""HCOMM's threads: a stream, and notifies that other threads of the rank can set."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from emu.comm.state import CommState, HasCommState, state_of
from emu.core.device_context import Handle
from emu.errors import EmuError, HcclCode
from emu.evidence.sync_trace import SyncTrace
from emu.evidence.wait_table import ENQUEUED, WaitKind
from emu.hcomm import host
from emu.hcomm.channel import Channel, moving, recording
from emu.hcomm.constants import MAX_NOTIFIES, HcommTransferType, below, member_of
from emu.job.task_types import TaskType
from emu.memory.buffer import Buffer
from emu.notify.notify import Notify, NotifyWait
from emu.stream import tasks
from emu.stream.executor import StreamExecutor
from emu.stream.progress import StreamWait
from emu.stream.stream import Stream


class Transfer(NamedTuple):
    """An item of ``Thread.transfer``. Its type says which of the other fields count."""

    type: int
    dst: Buffer | None = None
    src: Buffer | None = None
    op: str = "sum"
    notify: int = 0
    timeout: float = math.inf


def _numbers(_: CommState) -> Iterator[int]:
    """Counted in each communicator, because a rank keeps every distinct name for good."""
    return itertools.count()


class Thread(Handle):
    """With ``stream``, it wraps that; without, it has its own. It lasts until the communicator is destroyed."""

    def __init__(self, comm: HasCommState, stream: Stream | None = None, *, notifies: int = 0) -> None:
        self.comm_state = comm_state = state_of(comm)
        count = below(MAX_NOTIFIES + 1, notifies, "the number of notifies")
        self._owns_stream, self.notifies = stream is None, list[Notify]()
        name = f"HCOMM thread {next(comm_state.part(_numbers))}"
        with comm_state.device_context.selected():
            self._stream = comm_state.device.stream(name) if stream is None else comm_state.stream(stream)
            self.executor = self._stream.executor
            comm_state.at_end(self._destroy, first=self._finish)
            for index in range(count):
                self.notifies.append(comm_state.device.notify(f"{index} of {name}"))

    @property
    def stream(self) -> Stream:
        return self._stream

    def copy(self, dst: Buffer, src: Buffer) -> None:
        self._submit([moving(self.comm_state, "copy", dst, src, None)])

    def reduce(self, dst: Buffer, src: Buffer, op: str = "sum") -> None:
        self._submit([moving(self.comm_state, "local reduction", dst, src, op)])

    def write(
        self, channel: Channel, dst: Buffer, src: Buffer, op: str | None = None, *, notify: int | None = None
    ) -> None:
        """Copy, or with ``op`` reduce, into the peer's ``dst``; then record the peer's ``notify``, if one is given."""
        self._submit(self._channel(channel).write_operations(self.executor, dst, src, op, notify))

    def read(self, channel: Channel, dst: Buffer, src: Buffer, op: str | None = None) -> None:
        """Copy, or with ``op`` reduce, from the peer's ``src``."""
        self._submit([self._channel(channel).move_operation(dst, src, op, writes=False)])

    def write_nbi(self, channel: Channel, dst: Buffer, src: Buffer, *, notify: int | None = None) -> None:
        """Start a write, and go on. Nothing but its own ``notify`` is ordered after it until a fence."""
        carrier = self._channel(channel).carrier()
        self._submit(
            [tasks.HandOver(task, carrier) for task in channel.write_operations(carrier, dst, src, None, notify)]
        )

    def read_nbi(self, channel: Channel, dst: Buffer, src: Buffer) -> None:
        self._submit(
            [tasks.HandOver(self._channel(channel).move_operation(dst, src, None, writes=False), channel.carrier())]
        )

    def fence(self, channel: Channel) -> None:
        """Hold the thread until the channel's non-blocking transfers are done."""
        self._submit([_Fence(self._channel(channel))])

    def record(self, target: "Channel | Thread", index: int) -> None:
        """Set a notify of a channel's other end, or of another thread."""
        self._submit([self._recording(target, index)])

    def wait(self, source: "Channel | Thread", index: int, timeout: float | None = None) -> None:
        """Hold the thread until a notify of a channel's near end, or its own, is set; and clear it."""
        self._submit([self._waiting(source, index, timeout)])

    def transfer(self, channel: Channel, items: Iterable[Transfer]) -> None:
        """Several steps on one channel, in order. If one is refused, none is enqueued."""
        work = [task for item in items for task in self._steps(self._channel(channel), Transfer(*item))]
        if not work:
            raise EmuError("a batch transfer needs at least one item", HcclCode.PARA)
        self._submit(work)

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the tasks enqueued so far are done, and raise the first error among them."""
        self.comm_state.check()
        host.refuse_if_held(self.executor)
        self._stream.synchronize(timeout)

    def _steps(self, channel: Channel, item: Transfer) -> list[tasks.Task]:
        name = member_of(HcommTransferType, item.type).name
        if "_WAIT" in name:
            return [self._waiting(channel, item.notify, None if "DEFAULT" in name else item.timeout)]
        if "_RECORD" in name:
            return [self._recording(channel, item.notify)]
        if item.dst is None or item.src is None:
            raise EmuError(f"{name} needs dst and src", HcclCode.PTR)
        op = item.op if "REDUCE" in name else None
        if "_READ" in name:
            return [channel.move_operation(item.dst, item.src, op, writes=False)]
        return channel.write_operations(
            self.executor, item.dst, item.src, op, item.notify if "NOTIFY" in name else None
        )

    def _recording(self, target: "Channel | Thread", index: int) -> tasks.Task:
        notify = target.own_notify(index) if isinstance(target, Thread) else self._channel(target).peer_notify(index)
        return recording(self.comm_state, notify, self.executor)

    def _waiting(self, source: "Channel | Thread", index: int, timeout: float | None) -> tasks.Task:
        if isinstance(source, Thread) and source is not self:
            raise EmuError("a thread waits on its own notifies, which other threads record", HcclCode.PARA)
        notify = self.own_notify(index) if isinstance(source, Thread) else self._channel(source).own_notify(index)
        wait = NotifyWait(
            notify, self.comm_state.rank_context.strings.caller(), *host.wait_limit(self.comm_state, timeout)
        )
        return tasks.Blocking(TaskType.NOTIFY_WAIT, wait)

    def own_notify(self, index: int) -> Notify:
        self.comm_state.check()
        return self.notifies[below(len(self.notifies), index, "the index of the thread's notify")]

    def _channel(self, channel: Channel) -> Channel:
        if not isinstance(channel, Channel) or channel.comm_state.device is not self.comm_state.device:
            raise EmuError(f"expected a channel of this thread's device, not {channel!r:.80}", HcclCode.PARA)
        return channel

    def _submit(self, work: list[tasks.Task]) -> None:
        self.comm_state.check()
        host.submit(self.executor, work, self.comm_state.rank_context.strings.caller())

    def _finish(self) -> None:
        self.executor.drain()

    def _destroy(self) -> None:
        for notify in self.notifies:
            notify.destroy()
        if self._owns_stream and not self.executor.closed:
            with self.comm_state.device_context.selected():
                self._stream.destroy()

    def __repr__(self) -> str:
        return f"<HCOMM thread on {self.executor}>"


class _Fence(tasks.Task):
    type = TaskType.FENCE

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.carrier: StreamExecutor | None = None

    def run(self, executor: StreamExecutor) -> None:
        if nic := self._channel.nic_stream:
            self.carrier = carrier = nic.executor
            executor.rank_context.block(
                StreamWait(carrier, WaitKind.FENCE, carrier.counts[ENQUEUED], self.site, math.inf)
            )
            carrier.raise_error()

    def after(self, sync_trace: SyncTrace) -> None:
        if self.carrier:
            self.carrier.note_done()
