"""``HcclGroupStart`` and ``HcclGroupEnd``: calls that are put off, and then made together."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from emu.acl.declarations import hccl_comm
from emu.acl.state import runtime
from emu.collective.communicator import Communicator
from emu.core.safepoints import at_safe_point, claim_thread
from emu.errors import EmuError, HcclCode
from emu.evidence.strings import origin
from emu.ipc import libc
from emu.memory.buffer import Buffer
from emu.stream.stream import Stream

Item = tuple[str, Buffer, int]


class DeferredTransfer(NamedTuple):
    comm: Communicator
    stream: Stream
    item: Item


class _Deferred(NamedTuple):
    kind: str
    site: str
    device: int | None
    work: Callable[[], object] | DeferredTransfer


class _Group(threading.local):
    depth = 0

    def __init__(self) -> None:
        self.calls: list[_Deferred] = []


_group = _Group()


def run_or_defer(kind: str, work: Callable[[], object] | DeferredTransfer) -> None:
    """Do it now, or at the end of the thread's group. ``kind`` is "init", "collective" or "send or receive"."""
    if _group.depth:
        if _group.calls and (first := _group.calls[0].kind) != kind:
            raise EmuError(f"a group has calls of one kind, not {first} and {kind}", HcclCode.NOT_SUPPORT)
        rank_context = runtime().rank_context
        _group.calls.append(
            _Deferred(kind, rank_context.strings.text(rank_context.strings.caller()), rank_context.thread.device, work)
        )
    elif isinstance(work, DeferredTransfer):
        work.comm.send_or_receive(work.item[0], work.stream, [work.item])
    else:
        work()


@hccl_comm("HcclResult HcclGroupStart()")
def group_start() -> None:
    _group.depth += 1


@hccl_comm("HcclResult HcclGroupStatusGet(OUT bool *isGroupEnabled)")
def group_status_get() -> bool:
    return bool(_group.depth)


@hccl_comm("HcclResult HcclGroupEnd()", "Sends and receives are independent only if on one communicator and stream")
def group_end() -> None:
    if not _group.depth:
        raise EmuError("there was no HcclGroupStart", HcclCode.NOT_SUPPORT)
    _group.depth -= 1
    if _group.depth:
        return
    calls, _group.calls = _group.calls, []
    if calls and calls[0].kind == "init":
        _concurrently(calls)
        return
    batches: dict[tuple[Communicator, Stream], tuple[_Deferred, list[Item]]] = {}
    for call in calls:
        if isinstance(call.work, DeferredTransfer):
            batches.setdefault(call.work[:2], (call, []))[1].append(call.work.item)
        else:
            with _as_when_made(call):
                call.work()
    for (comm, stream), (first, items) in batches.items():
        with _as_when_made(first):
            comm.batch_send_recv(items, stream=stream)


def _concurrently(calls: list[_Deferred]) -> None:
    """Each blocks until the others have been made."""
    errors: list[EmuError] = []

    def run(call: _Deferred) -> None:
        assert callable(call.work)
        libc.ignore_leaks()
        claim_thread()
        try:
            with _as_when_made(call):
                call.work()
        except EmuError as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(call,), daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        at_safe_point(thread.join)
    if errors:
        raise errors[0]


@contextlib.contextmanager
def _as_when_made(call: _Deferred) -> Iterator[None]:
    thread = runtime().rank_context.thread
    before = origin.site, thread.device
    origin.site, thread.device = call.site, call.device
    try:
        yield
    finally:
        origin.site, thread.device = before
