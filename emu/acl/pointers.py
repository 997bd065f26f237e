"""From the addresses that a program passes to the buffers behind them."""

import bisect
import collections
import threading
import weakref

import numpy as np
from numpy.typing import DTypeLike

from emu.acl.failures import null
from emu.errors import AclCode, EmuError
from emu.memory.arena import Arena
from emu.memory.buffer import Buffer
from emu.memory.dtypes import as_dtype
from emu.memory.host import Pinned
from emu.memory.region import Allocation, Region

_FREED_KEPT = 256  # so that a use of one of those can be told where it was freed
_BYTE = np.dtype("u1")


def address_of(buffer: Buffer) -> int:
    return buffer.region.arena.address + buffer.offset


def is_pinned(buffer: Buffer) -> bool:
    return isinstance(buffer.region, Pinned)


class Pointers:
    """Allocations never overlap. Imports can, since several keys may name the same memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._starts: list[int] = []
        self._own: dict[int, Region] = {}
        self._imports: dict[Arena, list[Region]] = {}
        self._freed: collections.deque[Region] = collections.deque(maxlen=_FREED_KEPT)
        self._arenas: weakref.WeakSet[Arena] = weakref.WeakSet()

    def add(self, region: Region) -> int:
        address = _start(region)
        with self._lock:
            if isinstance(region, Allocation | Pinned):
                bisect.insort(self._starts, address)
                self._own[address] = region
            else:
                self._imports.setdefault(region.arena, []).append(region)
            if not isinstance(region, Pinned):
                self._arenas.add(region.arena)
        return address

    def remove(self, region: Region) -> None:
        address = _start(region)
        with self._lock:
            if self._own.get(address) is region:
                del self._own[address], self._starts[bisect.bisect_left(self._starts, address)]
            elif region in (imports := self._imports.get(region.arena, [])):
                imports.remove(region)
                if not imports:
                    del self._imports[region.arena]
            self._freed.append(region)

    def find(self, address: int, nbytes: int) -> Buffer | None:
        """Those bytes, or None if the address is not the runtime's memory, and so is pageable host memory or wrong."""
        region = self.region(address, nbytes)
        if region is None:
            return None
        region.check()
        if (excess := address + nbytes - _start(region) - region.nbytes) > 0:
            raise EmuError(
                f"{nbytes} bytes at {address:#x} run {excess} past the end of its {region.nbytes}-byte allocation"
            )
        return Buffer(region, address - region.arena.address, nbytes, _BYTE)

    def on_device(self, argument: str, address: int, count: int, dtype: DTypeLike = _BYTE) -> Buffer:
        if not address:
            raise null(argument)
        kind = dtype if isinstance(dtype, np.dtype) else as_dtype(dtype)
        buffer = self.find(address, count * kind.itemsize)
        if buffer is None or is_pinned(buffer):
            raise EmuError(f"{argument}, {address:#x}, is not device memory")
        if address % kind.itemsize:
            raise EmuError(f"{argument}, {address:#x}, is not a multiple of {kind.itemsize}", AclCode.ADDR_UNALIGNED)
        return Buffer(buffer.region, buffer.offset, buffer.nbytes, kind)

    def region(self, address: int, nbytes: int) -> Region | None:
        with self._lock:
            at = bisect.bisect(self._starts, address)
            if at and _holds(region := self._own[self._starts[at - 1]], address):
                return region
            imports = [each for arena, listed in self._imports.items() if _maps(arena, address) for each in listed]
            if found := [each for each in imports if _holds(each, address)]:
                return max(found, key=lambda each: (each.is_valid, _holds(each, address + nbytes - 1)))
            if stale := next((each for each in reversed(self._freed) if _holds(each, address)), None):
                return stale
            if any(_maps(arena, address) for arena in self._arenas):
                raise EmuError(f"{address:#x} is in device memory, but in no allocation")
        return None


def _start(region: Region) -> int:
    return region.arena.address + region.offset


def _holds(region: Region, address: int) -> bool:
    return 0 <= address - _start(region) < region.nbytes


def _maps(arena: Arena, address: int) -> bool:
    return 0 <= address - arena.address < arena.data.size
