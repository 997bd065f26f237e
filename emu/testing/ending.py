"""Ending a rank of a fork server as a program ends, while sparing what it shares with the server.

The interpreter's own teardown would also clean up after the server: it would delete a temporary file that a test
module made at import, and that the next test needs. So the rank cleans up only what it has made itself.
"""

import atexit
import contextlib
import functools
import gc
import io
import os
import signal
import sys
import threading
import weakref
from typing import Any

from emu.ipc import libc
from emu.runtime import api
from emu.runtime.finalizers import close_remaining_files


@functools.cache
def _inherited_files() -> weakref.WeakSet[Any]:
    """Log handlers count too, since some keep records back."""
    kinds: tuple[type, ...] = (io.TextIOWrapper, io.BufferedWriter)
    if handlers := sys.modules.get("logging.handlers"):
        kinds += (handlers.MemoryHandler,)
    return weakref.WeakSet(each for each in gc.get_objects() if type(each) in kinds)


def flush_inherited_files() -> None:
    """The server calls it first, or each rank would write what the server has buffered."""
    for file in _inherited_files():
        with contextlib.suppress(OSError, ValueError):
            file.flush()
    libc.quick.fflush(None)


def forget_inherited_cleanups() -> None:
    """The standard library registers its exit functions only once, so those are put back."""
    _inherited_files()
    gc.freeze()
    atexit._clear()
    finalize: Any = weakref.finalize
    for each in list(finalize._registry):
        each.atexit = False
    finalize._registered_with_atexit = False
    if logging := sys.modules.get("logging"):
        atexit.register(logging.shutdown)
    if util := sys.modules.get("multiprocessing.util"):
        sys.modules["multiprocessing.process"]._children.clear()
        atexit.register(util._exit_function)


def keep_handler_from_children(number: int, handler: object) -> None:
    """A child that the rank forks gets the default action, even for a signal that comes at once."""
    thread = threading.local()

    def block() -> None:
        thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, thread.mask)

    def reset() -> None:
        if signal.getsignal(number) is handler:
            signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


def shut_pools_down() -> None:
    """Those of ``concurrent.futures``, whose worker processes would otherwise never end."""
    for function in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        function()


def end_children() -> None:
    """After a failure or a skip, nothing will tell the children of ``multiprocessing`` to end."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.kill()


def clean_up() -> None:
    """Run exit functions and finalizers, leave the job, and close files."""
    atexit._run_exitfuncs()
    api.at_exit()
    close_remaining_files()
    for stream in (sys.stdout, sys.stderr):  # the program may have replaced them
        with contextlib.suppress(Exception):
            stream.flush()
    flush_inherited_files()
