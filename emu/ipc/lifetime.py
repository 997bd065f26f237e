"""Our own destructors: giving a resource back only when nothing can use it any more.

The cycle collector calls weakref callbacks and ``__del__`` on garbage before it knows that the garbage stays dead.
Another finalizer in the same cycle may still use the object, or bring it back to life. So an object that owns a
resource holds a *token*, and the resource is tied to the token. The collector does not track tokens, so a token dies
only when its owner's memory is really freed.

That can be on any thread, under any lock. So in a rank, a token's death runs no Python code. It only joins a queue,
which ``run_cleanups`` empties at the next safe point.
"""

import collections
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable

_untrack = ctypes.pythonapi["PyObject_GC_UnTrack"]
_untrack.argtypes = [ctypes.py_object]
_untrack.restype = None


class _Token:
    __slots__ = ("__weakref__",)


class _Cleanup(weakref.ref[_Token]):
    __slots__ = ("arguments", "function")
    function: Callable[..., object]
    arguments: tuple[object, ...]


is_deferring = False  # set while the process has safe points
due_cleanups: collections.deque[_Cleanup] = collections.deque()
_cleanups: dict[int, _Cleanup] = {}  # by id; a weak reference that nobody holds is never called
_running = threading.RLock()  # held while a thread empties the queue


def token_for(function: Callable[..., object], *arguments: object) -> object:
    """A token whose death leads to ``function(*arguments)``."""
    token = _Token()
    _untrack(token)
    cleanup = _Cleanup(token, due_cleanups.append if is_deferring else _run)
    cleanup.function = function
    cleanup.arguments = arguments
    _cleanups[id(cleanup)] = cleanup
    return token


def run_cleanups() -> None:
    """Returns once all that were due have ended, even one that another thread had begun.

    They are our own code, so any thread that holds no heap's lock may call this.
    """
    if sys.is_finalizing():  # Python may have stopped a thread that holds the lock
        return
    with _running:
        while due_cleanups:
            _run(due_cleanups.popleft())


def _run(cleanup: _Cleanup, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    if not is_finalizing():  # by then, modules' globals may be gone
        del _cleanups[id(cleanup)]
        cleanup.function(*cleanup.arguments)


def _reset_in_child() -> None:
    global _running
    _running = threading.RLock()  # another thread of the parent may have held it


os.register_at_fork(after_in_child=_reset_in_child)
