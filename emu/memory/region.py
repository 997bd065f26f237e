"""Allocations, and the name maps through which other processes open ranges of them."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from emu.core.device_context import DeviceContext
from emu.core.exports import Export, open_key, withdrawn
from emu.errors import AclCode, EmuError
from emu.evidence.strings import MAX_NAME_BYTES
from emu.evidence.sync_trace import READ, MemoryRange
from emu.ipc.names import MissingName, Uid, c_string
from emu.job.faults import ALLOCATION
from emu.memory.arena import Arena
from emu.memory.heap import Heap

POISON = 0xFF  # fresh memory under --check: NaN as a float, -1 as an integer
MAX_EXPORTS = 1000  # of one allocation, as in the stub

# rt_name_map_stub_t (real name, mapped name, size, valid flag, offset) with size and offset widened to 64 bits;
# then the owner's device, the allocation's ident, the dtype, the buffer's name, and whether it is sparse.
_NAME_MAP = struct.Struct(f"<106s106s4xQi4xQIQ32s{MAX_NAME_BYTES}s?")
_CHUNK = 128 << 10
_MAPPED_NAME_AT = 106
_VALID_FLAG_AT = 224


class Region:
    """The memory behind a buffer and all its views: an allocation, or a range of another process's."""

    is_ours = False  # an allocation that was not freed, which needs no other check while the rank is in its job
    unbacked: frozenset[int] | set[int] = frozenset()  # the chunks that this process has not seen to

    def __init__(self, device_context: DeviceContext, arena: Arena, offset: int, nbytes: int, name: str) -> None:
        self.device_context = device_context
        self.arena = arena
        self.offset = offset
        self.nbytes = nbytes
        self.name = name
        self.owner = (device_context.rank_context.job.id, device_context.rank_context.rank, device_context.device)
        self.freed_at: int | None = None  # the site of free()
        self.ident = self.handle = 0  # for the journal: of the allocation, and of this import of it

    def _make_sparse(self) -> None:
        self.unbacked = set(range(-(-self.nbytes // _CHUNK)))

    def back(self, offset: int, nbytes: int) -> None:
        """Before the first use of part of a sparse region, since on a full ``/dev/shm`` that would be a SIGBUS."""
        start = offset - self.offset
        for chunk in range(start // _CHUNK, -(-(start + nbytes) // _CHUNK)):
            if chunk in self.unbacked:
                self.arena.segment.reserve(self.offset + chunk * _CHUNK, min(_CHUNK, self.nbytes - chunk * _CHUNK))
                self.unbacked -= {chunk}

    @property
    def is_valid(self) -> bool:
        return self.freed_at is None

    def check(self) -> None:
        """Refuse memory that is no longer ours to touch."""
        rank_context = self.device_context.rank_context
        if rank_context.refusal or self.freed_at is not None:
            rank_context.check()
            self._note_stale_use()
            line = rank_context.strings.line(self.freed_at or 0)
            raise EmuError(f"{self} was freed{f' at {line}' if line else ''}", AclCode.INVALID_HANDLE)

    def free(self) -> None:
        Region.check(self)  # an import can be closed even after its exporter has freed it
        self.is_ours, self.freed_at = False, self.device_context.rank_context.strings.caller()
        if sync_trace := self.device_context.rank_context.sync_trace:
            sync_trace.free(self.freed_at, self.ident, self.handle)

    def _note_stale_use(self) -> None:
        """A task has noted its accesses already; a refused call has not."""
        rank_context = self.device_context.rank_context
        if rank_context.sync_trace and rank_context.thread.actor is None:
            whole = MemoryRange(self.ident, self.handle, self.offset, self.offset + self.nbytes, READ)
            rank_context.sync_trace.access(rank_context.strings.caller(), "a call that was refused", (whole,))

    def export(self, offset: int, nbytes: int, dtype: str, allow: Iterable[int] | None) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"buffer {self.name!r}" if self.name else "the buffer"


class Allocation(Region):
    """Freed by ``free``, or once no buffer, queued task or export refers to it."""

    _held = False

    def __init__(self, heap: Heap, nbytes: int, name: str) -> None:
        faults = heap.device_context.rank_context.faults
        for fault in (
            faults.due(ALLOCATION, heap.device_context.device, name) if faults.waiting and not heap.internal else ()
        ):
            faults.fire(fault)
            message = f"device {heap.device_context.device} is out of memory: the fault {fault.spec!r} was injected"
            raise EmuError(message, AclCode.MEMORY_ALLOCATION)
        self._heap = heap
        self._arena, offset = heap.take(nbytes)
        super().__init__(heap.device_context, self._arena, offset, nbytes, name)
        self._exports: dict[tuple[int, int, str], Export] = {}
        self._closed: list[Export] = []  # their importers must still learn of a free
        self._held = self.is_ours = True
        rank_context = heap.device_context.rank_context
        if rank_context.sync_trace:
            self.ident = rank_context.new_ident()
        if heap.sparse:
            self._make_sparse()
        if rank_context.sync_trace and (heap.sparse or not heap.internal):
            self.arena.data[offset : offset + nbytes * (not heap.sparse)] = POISON
            rank_context.sync_trace.created(
                rank_context.strings.caller(),
                "buffer",
                self.ident,
                name,
                heap.device_context.device,
                offset,
                nbytes,
            )

    def export(self, offset: int, nbytes: int, dtype: str, allow: Iterable[int] | None) -> str:
        self.check()
        if export := self._exports.get((offset, nbytes, dtype)):
            return export.extend(allow)
        if len(self._exports) == MAX_EXPORTS:
            raise EmuError(f"at most {MAX_EXPORTS} ranges of one allocation can be exported", AclCode.MEMORY_ALLOCATION)
        real_name = self.arena.segment.name.encode()
        record = _NAME_MAP.pack(
            real_name,
            b"",
            nbytes,
            1,
            offset,
            self.device_context.device,
            self.ident,
            dtype.encode(),
            self.name.encode(),
            self._heap.sparse,
        )
        export = self._exports[offset, nbytes, dtype] = Export(
            self.device_context.rank_context, "memory", record, allow
        )
        struct.pack_into("106s", export.segment.bytes, _MAPPED_NAME_AT, export.segment.name.encode())
        if (rank_context := self.device_context.rank_context).sync_trace:
            rank_context.sync_trace.created(
                rank_context.strings.caller(),
                "exported buffer",
                self.ident,
                self.name,
                self.device_context.device,
            )
        self._heap.exported.add(self)
        return export.key

    def withdraw(self, key: str) -> None:
        """Let nobody else open a key. Those who have can go on."""
        for span, export in list(self._exports.items()):
            if export.key == key:
                export.close()
                del self._exports[span]
                if export.was_opened:
                    self._closed = [*self._closed[1 - MAX_EXPORTS :], export]
                else:
                    export.revoke()

    def free(self) -> None:
        super().free()
        for export in (*self._exports.values(), *self._closed):
            export.segment.bytes[_VALID_FLAG_AT] = 0
            export.revoke()
        self._exports.clear()
        self._closed = []
        self._heap.exported.discard(self)
        self.arena.rouse(self.offset, self.nbytes)
        self._give_back()

    def _give_back(self) -> None:
        # Not in a forked child or after leaving the job, where the memory is still in others' use.
        if self._held and not self.device_context.rank_context.refusal:
            self._held = False
            if sync_trace := self.device_context.rank_context.sync_trace:
                sync_trace.ended("buffer", self.ident)
            self._heap.give_back(self._arena, self.offset, self.nbytes)

    __del__ = _give_back


def exported_range(key: bytes, arena: Uid) -> tuple[int, int] | None:
    """From a copy of a key's segment: the start and end of its range, if that is in ``arena``."""
    real_name, _, nbytes, _, offset, *_ = _NAME_MAP.unpack_from(key)
    return (offset, offset + nbytes) if c_string(real_name).endswith(str(arena)) else None


class Imported(Region):
    """A range that was opened by key. It outlives its exporter's process, but not its exporter's ``free``."""

    def __init__(self, device_context: DeviceContext, key: str) -> None:
        self._name_map = open_key(device_context.rank_context, "memory", key).bytes
        real_name, _, nbytes, valid, offset, device, ident, dtype, name, sparse = _NAME_MAP.unpack_from(self._name_map)
        uid = Uid.find(c_string(real_name))
        try:
            if not valid:
                raise MissingName(key)
            super().__init__(device_context, Arena.open(c_string(real_name)), offset, nbytes, c_string(name))
        except MissingName:
            raise withdrawn("memory", f"rank {uid.rank}") from None
        self.owner = (uid.job, uid.rank, device)
        self.ident, self.handle = ident, device_context.rank_context.new_ident()
        self.dtype = c_string(dtype)
        if sparse:
            self._make_sparse()

    @property
    def is_valid(self) -> bool:
        return super().is_valid and bool(self._name_map[_VALID_FLAG_AT])

    def check(self) -> None:
        super().check()
        if not self._name_map[_VALID_FLAG_AT]:
            self._note_stale_use()
            raise EmuError(f"{self} was freed by its exporter, rank {self.owner[1]}", AclCode.INVALID_HANDLE)

    def export(self, offset: int, nbytes: int, dtype: str, allow: Iterable[int] | None) -> str:
        raise EmuError(f"{self} was imported; only its owner can export it. Pass the owner's key on instead")
