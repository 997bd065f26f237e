"""What the higher layers build on a communicator, and give back when it is destroyed."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from emu.errors import AclCode, EmuError

T = TypeVar("T")
Action = Callable[[], object]


def destroyed_error(name: str) -> EmuError:
    return EmuError(f"communicator {name!r} was destroyed", AclCode.RT_INVALID_HANDLE)


class Resources:
    """Owns one member's parts, and the actions that end them. Any thread may use it.

    No action runs under the lock, because an action may wait for a stream.
    """

    def __init__(self, comm_name: str) -> None:
        self._comm_name = comm_name
        self._lock = threading.RLock()
        self._parts: dict[object, Any] = {}
        self._finishers: list[Action] = []
        self._releasers: list[Action] = []
        self._is_released = False

    def part(self, key: object, make: Callable[[], T]) -> T:
        """The one part of that key. ``make`` runs under the lock, so it must not wait."""
        with self._lock:
            if self._is_released:
                raise destroyed_error(self._comm_name)
            if key not in self._parts:
                self._parts[key] = make()
            part: T = self._parts[key]
        return part

    def add(self, release: Action | None, finish: Action | None) -> None:
        """If another thread has destroyed the communicator meanwhile, call ``release`` now, and raise."""
        with self._lock:
            if not self._is_released:
                if finish:
                    self._finishers.append(finish)
                if release:
                    self._releasers.append(release)
                return
        if release:
            release()
        raise destroyed_error(self._comm_name)

    def finish_work(self) -> None:
        """Wait for the tasks that use the resources."""
        with self._lock:
            finishers = list(self._finishers)
        for finish in finishers:
            finish()

    def release(self) -> None:
        """Give everything back, the newest first, even if some step fails."""
        with self._lock:
            releasers = self._releasers
            self._is_released = True
            self._finishers = []
            self._releasers = []
            self._parts.clear()
        with contextlib.ExitStack() as stack:
            for release in releasers:
                stack.callback(release)
