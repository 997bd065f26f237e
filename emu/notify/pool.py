"""A device's notifies in shared memory: the stub's ``rt_shm_notify_t``, followed by our facts about each slot."""

from __future__ import annotations

import struct
import weakref
from typing import NamedTuple

from emu.core.device_context import DeviceContext
from emu.errors import AclCode, EmuError
from emu.ipc import files
from emu.ipc.names import NOTIFY, Uid
from emu.ipc.parking import ParkingLot
from emu.ipc.segment import Segment
from emu.topology.model import MAX_RANKS

NOTIFY_MAX = 1024

# rt_shm_notify_t, in 64-bit words after its device id and name.
_HEAD = struct.Struct("<i128s4xQ")
REF_CNT = 144 // 8
OCCUPIED_FLAG = 152 // 8
RECORD_CNT = OCCUPIED_FLAG + NOTIFY_MAX
# Ours.
_LOT_SERIAL = RECORD_CNT + NOTIFY_MAX
_GLOBAL_ID = _LOT_SERIAL + 1
_FACTS = _GLOBAL_ID + 4
# A slot's facts. IDENT is new for each owner of the slot, and 0 while it is free.
IDENT, RECORDS, WAITS, MERGED, RECORDER, RECORD_SITE, KEY, OUTSIDERS, NAME, SITE, OPENS, IMPORTERS = range(12)
_FACT_WORDS = IMPORTERS + MAX_RANKS // 64

# Peers' pools and lots, each mapped once however many of its notifies and events are open.
# They need no lock: if two threads open one at once, either mapping serves.
_pools: weakref.WeakValueDictionary[Uid, Pool] = weakref.WeakValueDictionary()
_lots: weakref.WeakValueDictionary[Uid, ParkingLot] = weakref.WeakValueDictionary()


def open_lot(uid: Uid) -> ParkingLot:
    return _lots.get(uid) or _lots.setdefault(uid, ParkingLot.open(uid))


class Pool:
    """A mapping of one device's notifies. Any thread of any process may change them, but only under ``lot``."""

    def __init__(self, uid: Uid, segment: Segment, lot: ParkingLot) -> None:
        self.uid = uid
        self.segment = segment
        self.words = segment.words
        self.lot = lot
        self.global_id = self.words[_GLOBAL_ID]
        self.device: int = _HEAD.unpack_from(segment.bytes)[0]

    @classmethod
    def create(cls, device_context: DeviceContext, lot: ParkingLot) -> Pool:
        uid = device_context.rank_context.new_uid()
        size = 8 * (_FACTS + NOTIFY_MAX * _FACT_WORDS)
        segment = Segment.create(f"{NOTIFY}{uid}", size, reserve=8 * _FACTS, lasting=True)
        _HEAD.pack_into(segment.bytes, 0, device_context.device, segment.name.encode(), 1)
        segment.words[_LOT_SERIAL] = Uid.find(lot.segment.name).serial
        segment.words[_GLOBAL_ID] = device_context.global_id
        return cls(uid, segment, lot)

    @classmethod
    def open(cls, uid: Uid) -> Pool:
        pool = _pools.get(uid)
        if pool is None:
            segment = Segment.open(f"{NOTIFY}{uid}", lasting=True)
            lot = open_lot(uid._replace(serial=segment.words[_LOT_SERIAL]))
            pool = _pools.setdefault(uid, cls(uid, segment, lot))
        return pool

    def facts(self, slot: int) -> memoryview:
        return self.words[_FACTS + slot * _FACT_WORDS :][:_FACT_WORDS]

    def claim(self, ident: int) -> int:
        """With the lot locked: take the lowest free slot."""
        try:
            slot = self.words[OCCUPIED_FLAG:RECORD_CNT].tolist().index(0)
        except ValueError:
            raise EmuError(
                f"device {self.device} has no notify left: all {NOTIFY_MAX} are in use. destroy() gives one back",
                AclCode.RT_NO_NOTIFY_RESOURCE,
            ) from None
        self.segment.reserve(8 * (_FACTS + slot * _FACT_WORDS), 8 * _FACT_WORDS)
        facts = self.facts(slot)
        facts.cast("B")[:] = bytes(8 * _FACT_WORDS)
        facts[IDENT] = ident
        self.words[RECORD_CNT + slot] = 0
        self.words[OCCUPIED_FLAG + slot] = 1
        self.words[REF_CNT] += 1
        return slot

    def release(self, slot: int) -> None:
        """With the lot locked."""
        self.facts(slot)[IDENT] = 0
        self.words[RECORD_CNT + slot] = self.words[OCCUPIED_FLAG + slot] = 0
        self.words[REF_CNT] -= 1


HOST = 0x3FFFFF  # in place of a stream


class Recorder(NamedTuple):
    """Who recorded a notify or an event. It packs into one word."""

    job: int
    rank: int
    stream: int

    def pack(self) -> int:
        return self.job << 32 | self.rank << 22 | self.stream & HOST

    @classmethod
    def unpack(cls, word: int) -> Recorder:
        return cls(word >> 32, word >> 22 & 0x3FF, word & HOST)


def read_facts(pool: Uid, slot: int) -> tuple[int, ...] | None:
    """An observer's copy of a slot's facts."""
    data = files.read(f"{NOTIFY}{pool}", 8 * (_FACTS + slot * _FACT_WORDS), 8 * _FACT_WORDS)
    return tuple(memoryview(data).cast("Q")) if len(data) == 8 * _FACT_WORDS else None


def importers(facts: tuple[int, ...]) -> list[int]:
    """The ranks that have the notify open."""
    words = enumerate(facts[IMPORTERS:])
    return [64 * at + bit for at, word in words if word for bit in range(64) if word >> bit & 1]
