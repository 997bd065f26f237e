"""Keys: how one process opens another's memory, notify or event.

A key is ``<unique id>-<kind>``, and names a small segment: the stub's record for that kind, then the terms of the
grant. The exporter removes the name when the object goes, and ids never repeat, so a stale key opens nothing.
"""

from __future__ import annotations

from typing import NamedTuple

from emu.ipc.names import DEVICE_MEMORY, EVENT, NOTIFY, Uid
from emu.job.job import Job, RankWord
from emu.topology.model import MAX_RANKS

_PREFIXES = {"memory": DEVICE_MEMORY, "notify": NOTIFY, "event": EVENT}
KEY_PATTERN = r"[0-9a-f]{8}-[0-9a-f]{8}-[0-9a-f]{8}-(memory|notify|event)"

RECORD_BYTES = 512
IMPORTERS = slice(RECORD_BYTES, RECORD_BYTES + MAX_RANKS)  # a byte for each rank, so that importers need no lock
# The terms of the grant, as indices of 32-bit cells.
RESTRICTED = IMPORTERS.stop // 4  # only the listed pids may open the key
IN_JOB = RESTRICTED + 1  # the key was seen to reach a rank of the exporter's job
OUTSIDERS = RESTRICTED + 2  # a process of another job has opened it
CLOSED = RESTRICTED + 3  # nobody else can open it
PIDS = RESTRICTED + 4  # the list of pids starts here, and ends with 0


def segment_name(kind: str, uid: Uid) -> str:
    return f"{_PREFIXES[kind]}{uid}-key"


class KeyAccess(NamedTuple):
    """Who can use a key."""

    importers: frozenset[int]  # the ranks that have opened it
    openers: frozenset[int]  # the ranks that may open it
    outsiders: bool  # whether a process of another job has opened it, or might


def access_of(job: Job, copy: bytes) -> KeyAccess:
    """Who can use a key, from an observer's copy of the key's segment."""
    cells = memoryview(copy).cast("I")
    importers = frozenset(rank for rank, opened in enumerate(copy[IMPORTERS][: job.size]) if opened)
    if cells[CLOSED]:
        return KeyAccess(importers, importers, bool(cells[OUTSIDERS]))
    if not cells[RESTRICTED]:
        # A key that was never seen to reach a rank of this job may be on its way to another.
        return KeyAccess(importers, job.everyone, bool(cells[OUTSIDERS]) or not cells[IN_JOB] or job.takes_workers)
    allowed = set(allowed_pids(cells))
    pids = job.column(RankWord.PID)
    openers = frozenset(rank for rank, pid in enumerate(pids) if pid in allowed)
    return KeyAccess(importers, openers, bool(cells[OUTSIDERS]) or not allowed <= {*pids})


def allowed_pids(cells: memoryview) -> list[int]:
    pids = cells[PIDS:].tolist()
    return pids[: pids.index(0)]
