"""The way into every vendor call, from Python and from C.

A finalizer or a signal handler can run in a call's wait, or as the call ends, and make calls of its own. Those must
not join the interrupted code's open group, change its last error or move it to another context. So they get thread
state of their own, as they would on another thread. Only the context and the device start as the interrupted code's.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

from emu.acl import failures
from emu.acl.calls import groups
from emu.acl.state import AclContext, AclRuntime
from emu.core.safepoints import api_call
from emu.runtime import api

P = ParamSpec("P")
T = TypeVar("T")


class _ThreadState(NamedTuple):
    """All that one call leaves for the thread's next."""

    last_error: failures.LastError
    group: groups.Group
    context: AclContext | None
    device: int | None


class _Thread(threading.local):
    is_in_call = False
    of_interrupters: _ThreadState | None = None  # shared by the calls that interrupt the one in progress


_thread = _Thread()


def vendor_call(function: Callable[P, T]) -> Callable[P, T]:
    """``api_call``, with the thread's state kept apart from that of whatever interrupts the call."""
    inner = api_call(function)

    @functools.wraps(inner)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        thread = _thread
        if thread.is_in_call:
            with _interrupting():
                return call(*args, **kwargs)
        try:
            thread.is_in_call = True
            return inner(*args, **kwargs)
        finally:
            thread.is_in_call = False
            thread.of_interrupters = None

    return call


def call_back(function: Callable[[], object]) -> None:
    """For a call that runs a function of the program's on purpose. That function's calls are the thread's own."""
    try:
        _thread.is_in_call = False
        function()
    finally:
        _thread.is_in_call = True


@contextlib.contextmanager
def _interrupting() -> Iterator[None]:
    interrupted = _current_state()
    own = _thread.of_interrupters or interrupted._replace(last_error=failures.LastError(), group=groups.Group())
    try:
        _install(own)
        _thread.of_interrupters = None
        _thread.is_in_call = False
        yield
    finally:
        _thread.is_in_call = True
        own = _current_state()
        _install(interrupted)
        _thread.of_interrupters = own


def _current_state() -> _ThreadState:
    context = None
    device = None
    if rank := api.joined():
        context = rank.rank_context.part(AclRuntime).current.context
        device = rank.rank_context.thread.device
    return _ThreadState(failures.thread.last_error, groups.thread.group, context, device)


def _install(state: _ThreadState) -> None:
    failures.thread.last_error = state.last_error
    groups.thread.group = state.group
    if rank := api.joined():
        rank.rank_context.part(AclRuntime).current.context = state.context
        rank.rank_context.thread.device = state.device
