"""A device's memory: its capacity, and the arenas that allocations come from."""

from __future__ import annotations

import collections
import gc
import threading

from emu.core.device_context import DeviceContext
from emu.errors import AclCode, EmuError
from emu.ipc.segment import PAGE, round_up
from emu.memory.arena import ALIGNMENT, OwnArena


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


class Heap:
    """What an ``internal`` one holds is the emulator's own: it is not counted, and no fault hits it.

    A ``sparse`` one is internal too, and leaves it to its regions to back what is used.
    """

    def __init__(self, device_context: DeviceContext, *, internal: bool = False, sparse: bool = False) -> None:
        internal |= sparse
        self.device_context, self.internal, self.sparse = device_context, internal, sparse
        self.capacity = 2**63 if internal else device_context.rank_context.job.settings.device_memory
        self.exported: set[object] = set()  # kept from the garbage collector
        self._used = 0
        self._usage = (
            memoryview(bytearray(8)).cast("Q")
            if internal
            else device_context.rank_context.wait_table.usage(device_context.device)
        )
        self._usage[0] = 1
        self._arenas: list[OwnArena] = []
        self._lock = threading.Lock()
        self._returned: collections.deque[tuple[OwnArena, int, int]] = collections.deque()

    @property
    def used(self) -> int:
        with self._lock:
            self._collect()
            return self._used

    def take(self, nbytes: int) -> tuple[OwnArena, int]:
        try:
            return self._take(self._footprint(nbytes))
        except EmuError:
            gc.collect()  # dropped buffers may be waiting in reference cycles
            return self._take(self._footprint(nbytes))

    def _take(self, size: int) -> tuple[OwnArena, int]:
        with self._lock:
            self._collect()
            if self._used + size > self.capacity:
                raise EmuError(
                    f"device {self.device_context.device} is out of memory: {format_bytes(size)} wanted, with "
                    f"{format_bytes(self._used)} of {format_bytes(self.capacity)} in use. Free some, or raise the "
                    "capacity with --device-memory or EMU_DEVICE_MEMORY",
                    AclCode.MEMORY_ALLOCATION,
                )
            for arena in self._arenas:
                if (offset := arena.take(size, backed=not self.sparse)) is not None:
                    break
            else:
                arena = OwnArena(self.device_context.rank_context.new_uid(), size)
                offset = arena.take(size, backed=not self.sparse)
                assert offset is not None
                self._arenas.append(arena)
            self._used += size
            self._usage[0] = 1 + self._used
            return arena, offset

    def give_back(self, arena: OwnArena, offset: int, nbytes: int) -> None:
        """Never blocks: the garbage collector calls this, perhaps from inside ``take``."""
        self._returned.append((arena, offset, self._footprint(nbytes)))
        while self._returned and self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._returned:
            arena, offset, size = self._returned.popleft()
            arena.give_back(offset, size)
            if arena.is_empty and arena is not self._arenas[0]:
                self._arenas.remove(arena)
            self._used -= size
            self._usage[0] = 1 + self._used

    def _footprint(self, nbytes: int) -> int:
        return round_up(max(nbytes, 1), PAGE if self.sparse else ALIGNMENT)  # whole pages start as zeros
