"""The order that the classes of Python's ``queue`` give, and asyncio's queue of calls from other threads."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from emu.core import safepoints
from emu.sanitizer.sync_points import SyncPoint, point_of, release_before, trace_of_caller, watched_trace
from emu.sanitizer.wrapping import Method, around

_ANY_ITEM = 0  # no object has this id


@dataclass
class _Queued:
    """One object in a queue. It may be there several times, as ``None`` often is."""

    point: SyncPoint = field(default_factory=SyncPoint)
    times: int = 0


class _QueueOrder:
    """Puts whoever gets an item after whoever put that item, and after no other ``put``. Any thread may use it.

    Items are known by their ids, so the queue's contents stay as the program expects them.
    """

    def __init__(self, *, tells_items_apart: bool) -> None:
        self.gets = SyncPoint()  # what consumers did before they came for another item
        self._tells_items_apart = tells_items_apart
        self._items: dict[int, _Queued] = {}  # by id
        self._lock = threading.RLock()

    def count(self, item: object, change: int) -> SyncPoint:
        """The item is about to enter the queue, or has left it. Returns its point."""
        key = id(item) if self._tells_items_apart else _ANY_ITEM
        return safepoints.without_handlers(self._count, key, change)

    def _count(self, key: int, change: int) -> SyncPoint:
        with self._lock:
            queued = self._items.get(key) or self._items.setdefault(key, _Queued())
            queued.times += change
            if queued.times <= 0 and key != _ANY_ITEM:
                del self._items[key]
            return queued.point

    def acquire_all(self) -> None:
        """For a thread that has looked at the queue's length, which every put and every get may have changed."""
        self.gets.acquire()
        for queued in self._items.copy().values():
            queued.point.acquire()


def _order_of(queue: Any) -> _QueueOrder:
    attributes = vars(queue)
    if "_sync_order" not in attributes:
        # A subclass may store something other than it is given, and items from before the check were not counted.
        is_standard = type(queue).__module__ == "queue"
        is_empty = not safepoints.without_handlers(queue.qsize) if is_standard else False
        attributes.setdefault("_sync_order", _QueueOrder(tells_items_apart=is_empty))
    order: _QueueOrder = attributes["_sync_order"]
    return order


def wrap_queues(module: ModuleType) -> None:
    if not hasattr(module, "SimpleQueue"):  # the program has a queue.py of its own
        return
    # The original is written in C. Its ``_nowait`` methods do not call the other two, as those of ``Queue`` do.
    simple = type("SimpleQueue", (module.SimpleQueue,), {"__module__": "queue", "__doc__": module.SimpleQueue.__doc__})
    around(simple, "put", "put_nowait")(_put)
    around(simple, "get", "get_nowait")(_get)
    around(simple, "qsize", "empty")(_look)
    vars(module)["SimpleQueue"] = simple
    around(module.Queue, "put")(_put)
    around(module.Queue, "get")(_get)
    around(module.Queue, "qsize", "empty", "full")(_look)
    around(module.Queue, "task_done")(release_before)
    around(module.Queue, "join")(_join)


def _put(put: Method, queue: Any, item: object, *args: Any, **kwargs: Any) -> None:
    if not watched_trace():
        put(queue, item, *args, **kwargs)
        return
    order = _order_of(queue)
    order.count(item, +1).release()
    try:
        put(queue, item, *args, **kwargs)
    except Exception:  # the queue is full
        order.count(item, -1)
        raise
    if getattr(queue, "maxsize", 0) > 0:  # there was room only because consumers had come for more
        order.gets.acquire()


def _get(get: Method, queue: Any, *args: Any, **kwargs: Any) -> Any:
    if watched_trace():
        _order_of(queue).gets.release()
    item = get(queue, *args, **kwargs)
    if watched_trace():  # the rank may have made its first call meanwhile
        _order_of(queue).count(item, -1).acquire()
    return item


def _look(look: Method, queue: Any) -> Any:
    answer = look(queue)
    if trace_of_caller():
        _order_of(queue).acquire_all()
    return answer


def _join(join: Method, queue: Any) -> None:
    join(queue)
    point_of(queue).acquire()


def wrap_event_loops(module: ModuleType) -> None:
    """All that asyncio hands from a thread to a loop goes through ``call_soon_threadsafe``."""

    @around(module.BaseEventLoop, "call_soon_threadsafe")
    def call_soon_threadsafe(call_soon: Method, loop: Any, *args: Any, **kwargs: Any) -> Any:
        if trace_of_caller():
            point = SyncPoint()
            point.release()
            call_soon(loop, point.acquire)  # a loop makes its calls in order
        return call_soon(loop, *args, **kwargs)
