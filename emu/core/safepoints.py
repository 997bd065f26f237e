"""Safe points: the only places where the program's finalizers, weakref callbacks and signal handlers start.

Python could start such code at any allocation or bytecode, and that code can call the emulator or take the program's
own locks. So it is put off while a thread is in a call of ours, and never runs on one of our threads. A *safe point* is
a thread of the program that is outside all our calls, or is in ``RankContext.block`` and so holds none of our locks.

Four kinds of work are deferred to the next safe point:

* signal handlers (``signals.py``);
* automatic garbage collection (``collector.py``);
* dropping finished tasks, which may hold the last reference to an object of the program's;
* our own destructors (``emu.ipc.lifetime``).

The end of every call is a safe point. ``prompter.py`` sees to a program that makes no calls.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from gc import get_count
from types import FrameType
from typing import ParamSpec, TypeVar

from emu.core.collector import collector
from emu.core.signals import Handler, wrap_handlers
from emu.evidence.sync_trace import SyncTrace
from emu.evidence.wait_table import ActorSlot
from emu.ipc import lifetime
from emu.ipc.lifetime import due_cleanups, run_cleanups

P = ParamSpec("P")
T = TypeVar("T")
NO_STREAM = -1


class _Thread(threading.local):
    depth = 0  # how many calls of ours it is in
    is_ours = False
    is_finalizing = False  # it is dropping tasks or collecting, so the finalizers' own calls must not start more
    waits_on: ActorSlot | None = None


class _Process:
    handlers_are_wrapped = False
    drops = 0  # how often finished tasks have been dropped
    signalled_thread = 0  # the main thread, once a handler has been deferred
    sync_trace: SyncTrace | None = None  # of the current rank


_thread = _Thread()
_ranks: list[SyncTrace | None] = []  # a test's rank can be nested in another; the current one is last
_signals: dict[int, Handler] = {}
_finished: collections.deque[tuple[int, object]] = collections.deque()  # each with the id of the stream that had it

# By thread id, the program's threads that are asleep at a safe point, and would drop tasks and collect if woken.
sleepers: dict[int, ActorSlot] = {}

# ``drop_later((stream, thing))`` hands a reference over to the next safe point. It is the deque's own method, since a
# Python function's frame could outlive the hand-over, and be the one to drop the last reference.
drop_later = _finished.append


def api_call(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates every public entry. Deferred work waits until the outermost call ends, and is done then."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        thread = _thread
        outer = thread.depth
        try:
            thread.depth = outer + 1
            return function(*args, **kwargs)
        finally:
            thread.depth = outer
            if not outer and (_finished or _signals or due_cleanups or get_count()[0] > collector.due_above):
                run_deferred()

    return call


def start(sync_trace: SyncTrace | None) -> None:
    """The process has become a rank."""
    _ranks.append(sync_trace)
    _Process.sync_trace = sync_trace
    collector.take_over()
    lifetime.is_deferring = True
    wrap_handlers_if_able()


def stop(sync_trace: SyncTrace | None) -> None:
    """The rank has left its job. Handlers stay wrapped, which does no harm."""
    _ranks.remove(sync_trace)
    _Process.sync_trace = _ranks[-1] if _ranks else None
    if not _ranks:
        collector.hand_back()
        lifetime.is_deferring = False


def wrap_handlers_if_able() -> bool:
    """Whether the handlers are wrapped now. If not, the main thread must call this."""
    if not _Process.handlers_are_wrapped:
        _Process.handlers_are_wrapped = wrap_handlers(_deliver)
    return _Process.handlers_are_wrapped


def claim_thread() -> None:
    """The calling thread is the emulator's own: it has no safe points."""
    _thread.is_ours = True
    _thread.depth = 1


def is_our_thread() -> bool:
    return _thread.is_ours


def run_deferred() -> None:
    """Does nothing, unless this thread is at a safe point."""
    thread = _thread
    if thread.depth:
        return
    if not thread.is_finalizing and (_finished or collector.is_due()):
        try:
            thread.is_finalizing = True
            _finalize()
        finally:
            thread.is_finalizing = False
    if due_cleanups:
        try:
            thread.depth = 1
            run_cleanups()
        finally:
            thread.depth = 0
    while _signals and _Process.signalled_thread == threading.get_ident():
        for number in list(_signals):
            if handler := _signals.pop(number, None):
                handler(number, sys._getframe())


def _finalize() -> None:
    _Process.drops += 1
    sync_trace = _Process.sync_trace
    for _ in range(len(_finished)):
        try:
            stream, thing = _finished.popleft()
        except IndexError:  # another thread has taken the rest
            break
        if sync_trace is None:
            del thing
            continue
        with sync_trace.finalizing([] if stream == NO_STREAM else [stream]):
            del thing
    if get_count()[0] > collector.due_above and collector.is_due():
        with sync_trace.finalizing([]) if sync_trace else contextlib.nullcontext():
            collector.collect()


def at_safe_point(function: Callable[[], T]) -> T:
    """Call ``function`` as if from outside all our calls. The caller must hold none of our locks.

    On a thread of ours it is simply called.
    """
    thread = _thread
    if thread.is_ours:
        return function()
    depth = thread.depth
    try:
        thread.depth = 0
        run_deferred()
        return function()
    finally:
        thread.depth = depth


# Signal handlers.


def _deliver(handler: Handler, number: int, frame: FrameType | None) -> None:
    thread = _thread
    if not thread.depth:
        handler(number, frame)
        return
    _Process.signalled_thread = threading.get_ident()
    _signals[number] = handler
    if thread.waits_on:  # it may be just about to sleep
        thread.waits_on.wake()


def raise_deferred_ctrl_c() -> None:
    """For a wait that is no safe point. Python's own handler is not the program's code, and only raises."""
    if _signals.get(signal.SIGINT) is signal.default_int_handler and _Process.signalled_thread == threading.get_ident():
        del _signals[signal.SIGINT]
        raise KeyboardInterrupt


# Waits.


def begin_wait(actor: ActorSlot | None) -> ActorSlot | None:
    """This thread of the program's may now sleep on ``actor``, at a safe point. Returns what to give ``end_wait``."""
    thread = _thread
    outer = thread.waits_on
    thread.waits_on = actor
    if actor and not thread.is_finalizing:
        sleepers[threading.get_ident()] = actor
    else:
        sleepers.pop(threading.get_ident(), None)
    return outer


def end_wait(outer: ActorSlot | None) -> None:
    begin_wait(outer)


def has_work_for_this_thread() -> bool:
    if _signals and _Process.signalled_thread == threading.get_ident():
        return True
    return not _thread.is_finalizing and (bool(_finished) or collector.is_due())


def has_finished_tasks() -> bool:
    return bool(_finished)


def drops_so_far() -> int:
    return _Process.drops


def has_signals() -> bool:
    return bool(_signals)


def _reset_in_child() -> None:
    """A forked child has none of our threads, and is no rank."""
    _signals.clear()
    sleepers.clear()
    if _ranks:
        _ranks.clear()
        _Process.sync_trace = None
        collector.hand_back()
        lifetime.is_deferring = False
    if _thread.is_ours:  # a callback has forked, and its thread is now the child's main one
        _thread.is_ours = False
        _thread.depth = 0


os.register_at_fork(after_in_child=_reset_in_child)
