"""The order that a ``concurrent.futures.Future`` gives, and with it pools and asyncio's ``run_in_executor``.

Whoever looks at a future comes after its maker, after whoever has ended it, and after whoever has added a callback.
Every look takes the future's lock, also that of ``wait`` and ``as_completed``, and that of the worker who starts it.
"""

from __future__ import annotations

import threading
from types import ModuleType
from typing import Any

from emu.sanitizer.sync_points import SyncPoint, point_of, release_before
from emu.sanitizer.wrapping import Method, around


class _FutureCondition(threading.Condition):
    """Taking it acquires the future's point. Letting go releases nothing, since a look tells nobody anything."""

    def __init__(self, point: SyncPoint) -> None:
        super().__init__()
        self._point = point
        del vars(self)["acquire"]  # ``Condition`` puts the lock's own method there, which would hide ours

    def __enter__(self) -> bool:
        super().__enter__()
        try:
            self._point.acquire()
        except BaseException:  # of a signal handler
            self.release()
            raise
        return True

    acquire = __enter__  # type: ignore[assignment]

    def wait(self, timeout: float | None = None) -> bool:
        was_notified = super().wait(timeout)
        self._point.acquire()
        return was_notified


def wrap_futures(module: ModuleType) -> None:
    around(module.Future, "__init__")(_make)
    around(module.Future, "set_result", "set_exception", "cancel", "add_done_callback")(release_before)


def _make(initialize: Method, future: Any) -> None:
    initialize(future)
    point = point_of(future)
    vars(future)["_condition"] = _FutureCondition(point)
    point.release()
