"""Wrapping the program's Python signal handlers, so that they can wait for a safe point.

A signal mask would not hold them off: Python runs a handler on the main thread, whichever thread got the signal.
``signal.signal`` and ``signal.getsignal`` go on taking and showing the program's own handlers.
"""

import _signal
import ctypes
import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

from emu.ipc import libc

Handler = Callable[[int, FrameType | None], object]
Deliver = Callable[[Handler, int, FrameType | None], None]

_SIGACTION_BYTES = 256  # more than struct sigaction takes on any architecture
_set_handler = _signal.signal
_get_handler = _signal.getsignal


class _Wrapped:
    def __init__(self, handler: Handler, deliver: Deliver) -> None:
        self.handler = handler
        self._deliver = deliver

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._deliver(self.handler, number, frame)


def wrap_handlers(deliver: Deliver) -> bool:
    """Have ``deliver`` called in place of every handler, present or future.

    False if some are left, because only the main thread may replace one.
    """

    @functools.wraps(_set_handler)
    def set_handler(number: int, handler: Any, /) -> Any:
        if callable(handler):
            handler = _Wrapped(handler, deliver)
        return _unwrapped(_set_handler(number, handler))

    @functools.wraps(_get_handler)
    def get_handler(number: int, /) -> Any:
        return _unwrapped(_get_handler(number))

    # The module signal looks these two up at each call, so this also reaches names that were imported from it earlier.
    vars(_signal).update(signal=set_handler, getsignal=get_handler)
    for number in range(1, _signal.NSIG):
        handler = _get_handler(number)
        if callable(handler) and not isinstance(handler, _Wrapped):
            # Keep what the kernel has been told: SA_RESTART, or a handler that compiled code has put in front.
            action = ctypes.create_string_buffer(_SIGACTION_BYTES)
            libc.quick.sigaction(number, None, action)
            try:
                set_handler(number, handler)
            except ValueError:
                return False
            libc.quick.sigaction(number, action, None)
    return True


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Wrapped) else handler
