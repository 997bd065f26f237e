"""What every object of a device needs to know about it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from emu.core.rank_context import RankContext
from emu.errors import AclCode, EmuError
from emu.evidence.strings import MAX_NAME_BYTES


@dataclass(frozen=True, eq=False)
class DeviceContext:
    """One device of one rank. It is immutable, and every object of that device refers to the same one."""

    rank_context: RankContext
    device: int  # its physical id, which reports show
    logical_id: int  # its index among the devices that were visible when it was opened

    @property
    def global_id(self) -> int:
        """Equal for all processes that open the same device."""
        return self.rank_context.server << 8 | self.device

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Make this the calling thread's device for the length of the block."""
        thread = self.rank_context.thread
        before = thread.device
        thread.device = self.device
        try:
            yield
        finally:
            thread.device = before

    def require_current(self, what: str) -> None:
        """Refuse a thread whose device is not this one."""
        self.rank_context.check()
        current = self.rank_context.thread.device
        if current != self.device:
            has = "has no device" if current is None else f"is on device {current}"
            raise EmuError(
                f"this thread {has}, but {what} is on device {self.device}; call emu.device({self.logical_id}) first",
                AclCode.RT_CONTEXT_NULL if current is None else AclCode.RT_STREAM_CONTEXT,
            )


def checked_name(name: str | None) -> str:
    if name is None:
        return ""
    if not isinstance(name, str) or len(name.encode(errors="backslashreplace")) > MAX_NAME_BYTES:
        raise EmuError(f"a name is a string of at most {MAX_NAME_BYTES} bytes, not {name!r:.60}")
    return name.replace("\0", " ").encode(errors="backslashreplace").decode()


class Handle:
    """An object that means something only in the process that made or opened it."""

    __slots__ = ()

    def __reduce__(self) -> str:
        kind = type(self).__name__
        hint = "; pass the key from its export() instead" if hasattr(self, "export") else ""
        raise TypeError(f"a {kind} cannot be pickled or copied{hint}")
