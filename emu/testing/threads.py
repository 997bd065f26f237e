"""Waiting for the threads that a test has started, without waiting for those that only its fixtures can stop.

A pool starts its workers at the first ``submit``, so a thread that appears during the body of a test may well be a
fixture's. Two signs tell such a thread from the body's own: a fixture's teardown refers to it, or it is *parked*,
that is, asleep without a timeout until another thread of this process wakes it.
"""

from __future__ import annotations

import gc
import os
import threading
import time
import types
from collections.abc import Collection, Iterable
from typing import cast

from emu.ipc.threads import are_at_rest
from emu.stream.worker import EmulatorThread

_LOOK_INTERVAL = 0.005
_MOST_OBJECTS_SEARCHED = 200_000
_PYTEST_MODULES = ("_pytest", "pluggy")  # their objects refer to everything


def started_since(earlier: Collection[threading.Thread]) -> list[threading.Thread]:
    """The live threads, other than ``earlier`` ones, that Python would wait for at the end of a program."""
    return [thread for thread in threading.enumerate() if not thread.daemon and thread not in earlier]


def is_pool_worker(thread: threading.Thread) -> bool:
    """Whether the thread runs the work of a ``ThreadPoolExecutor``."""
    return getattr(getattr(thread, "_target", None), "__module__", "") == "concurrent.futures.thread"


def wait_for_end(earlier: Collection[threading.Thread]) -> None:
    """Wait until each thread started since ``earlier`` has ended. A pool's threads need only be idle."""
    while True:
        wait_for_rest(earlier, ())
        others = [each for each in started_since(earlier) if not (is_pool_worker(each) or _manages_processes(each))]
        if not others:
            return
        others[0].join()


def _manages_processes(thread: threading.Thread) -> bool:
    """Whether it is the thread of a ``ProcessPoolExecutor``, which never parks and runs none of the test's work."""
    return type(thread).__module__ == "concurrent.futures.process"


def wait_for_rest(earlier: Collection[threading.Thread], teardowns: Collection[object]) -> None:
    """Wait until each thread started since ``earlier`` has ended, is parked, or is one that ``teardowns`` refer to."""
    seen = set(started_since(earlier))
    if not seen:
        return
    # If this thread polled, hang diagnosis would count it as one that may yet end a wait. While it joins, it does not.
    poller = EmulatorThread(target=_poll_until_rest, args=(earlier, teardowns, seen), name="emu test", daemon=True)
    poller.start()
    poller.join()
    for thread in seen:
        if thread.ident is not None and not thread.is_alive():
            thread.join()  # which tells --check that the thread's work came first


def _poll_until_rest(
    earlier: Collection[threading.Thread], teardowns: Collection[object], seen: set[threading.Thread]
) -> None:
    """Adds the threads that it meets to ``seen``."""
    of_fixtures = _threads_reachable_from(teardowns)
    while True:
        threads = started_since(earlier)
        if not seen.issuperset(threads):
            seen.update(threads)
            of_fixtures = _threads_reachable_from(teardowns)
        awaited = [thread for thread in threads if thread not in of_fixtures and not _manages_processes(thread)]
        if not os.path.exists("/proc/self/syscall"):  # then a pool's worker counts as idle, or no test would end
            awaited = [thread for thread in awaited if not is_pool_worker(thread)]
        if not awaited or (are_at_rest(each.native_id or 0 for each in awaited) and started_since(earlier) == threads):
            return
        time.sleep(_LOOK_INTERVAL)


def _threads_reachable_from(roots: Iterable[object]) -> set[threading.Thread]:
    """Searches breadth first, so that large data beside a thread does not hide it."""
    queue = list(roots)
    visited = set(map(id, queue))
    threads = set()
    for value in queue:  # which grows as we go
        if issubclass(type(value), threading.Thread):  # unlike isinstance, this runs no code of a proxy object's
            threads.add(cast(threading.Thread, value))
        elif len(queue) < _MOST_OBJECTS_SEARCHED:
            for referent in _referents(value):
                if gc.is_tracked(referent) and id(referent) not in visited:
                    visited.add(id(referent))
                    queue.append(referent)
    return threads


def _referents(value: object) -> list[object]:
    """What ``value`` refers to. Of a module's variables, code refers only to those that it names."""
    kind = type(value)
    if issubclass(kind, type | types.ModuleType | types.FrameType) or str(kind.__module__).startswith(_PYTEST_MODULES):
        return []
    if type(value) is types.GeneratorType and value.gi_frame:
        frame = value.gi_frame
        return [*frame.f_locals.values(), *_named_globals(frame.f_code, frame.f_globals)]
    if type(value) is types.FunctionType:
        return [value.__closure__, value.__defaults__, *_named_globals(value.__code__, value.__globals__)]
    return gc.get_referents(value)


def _named_globals(code: types.CodeType, variables: dict[str, object]) -> list[object]:
    """The globals that ``code`` names, also as ``module.name``. Not those of ``threading``, which lists all threads."""
    if str(variables.get("__name__")).startswith(("threading", "concurrent.futures", *_PYTEST_MODULES)):
        return []
    named = [variables[name] for name in code.co_names if name in variables]
    for module in [each for each in named if type(each) is types.ModuleType]:
        named += [vars(module)[name] for name in code.co_names if name in vars(module)]
    return named
