"""The order that ``threading.Lock`` and ``RLock`` give, and with them ``Condition``.

Both locks are written in C, and their methods cannot be replaced. So the names in ``threading`` are, and only a lock
that is made after that is seen.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

from emu.sanitizer.sync_points import SyncPoint

# Their locks stay plain. The modules' guard objects whose order is recorded more exactly elsewhere. The packages'
# are shared by threads that mean nothing by it, and would hide a race between, say, any two threads that log.
_PLAIN_IN_MODULES = ("threading", "queue", "concurrent.futures._base", "concurrent.futures.thread")
_PLAIN_IN_PACKAGES = ("emu", "logging", "coverage", "tqdm", "_pytest")


def wrap_locks() -> None:
    threading.Lock = _TracedLock  # type: ignore[assignment]
    threading.RLock = _TracedRLock  # type: ignore[assignment]


def _is_programs(maker: FrameType | None) -> bool:
    """Whether a lock that this frame makes is to be traced."""
    if maker and maker.f_code is threading.Condition.__init__.__code__:
        maker = maker.f_back
    module = str(maker.f_globals.get("__name__")) if maker else ""
    return module not in _PLAIN_IN_MODULES and module.partition(".")[0] not in _PLAIN_IN_PACKAGES


class _LockClass(type):
    """Lets a class stand in for ``threading.Lock`` or ``RLock``, also as an argument of ``isinstance``."""

    make_plain: Callable[[], Any]

    def __call__(cls) -> Any:
        plain = cls.make_plain()
        return super().__call__(plain) if _is_programs(sys._getframe().f_back) else plain

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type(cls.make_plain()))


class _TracedLock(metaclass=_LockClass):
    """A lock whose holder comes after its earlier holders. Any thread may use it."""

    __slots__ = ("__weakref__", "_plain", "_point")
    make_plain: ClassVar[Callable[[], Any]] = staticmethod(threading.Lock)

    def __init__(self, plain: Any) -> None:
        self._plain = plain
        self._point = SyncPoint()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not self._plain.acquire(blocking, timeout):
            return False
        try:
            self._point.acquire()
        except BaseException:  # of a signal handler; the caller will take it that it does not hold the lock
            self._plain.release()
            raise
        return True

    __enter__ = acquire

    def release(self) -> None:
        self.__exit__()

    def __exit__(self, *exception: object) -> None:
        try:
            self._point.release()
        finally:
            self._plain.release()

    def locked(self) -> bool:
        if self._plain.locked():
            return True
        self._point.acquire()
        return False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._plain)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._plain.__reduce_ex__(protocol)  # which refuses, in Python's own words

    def __repr__(self) -> str:
        return repr(self._plain)


class _TracedRLock(_TracedLock):
    """It also has the two methods by which ``Condition.wait`` lets go of a lock that is held several times."""

    __slots__ = ()
    make_plain = staticmethod(threading.RLock)

    def _release_save(self) -> Any:
        self._point.release()
        return self._plain._release_save()

    def _acquire_restore(self, state: Any) -> None:
        self._plain._acquire_restore(state)
        self._point.acquire()
