"""``ASCEND_RT_VISIBLE_DEVICES``: which devices a process sees. It knows them by *logical* ids, counted from 0."""

import itertools

from emu.errors import AclCode, EmuError
from emu.ipc.libc import getenv
from emu.topology.model import Topology

VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"


def visible_devices(topology: Topology) -> list[int]:
    """The physical id of each logical one. The list ends before its first bad item; one that does not rise is empty."""
    count = topology.device_count
    text = getenv(VARIABLE)
    if text is None:
        return list(range(count))
    items = itertools.takewhile(lambda item: item.isdecimal() and len(item) < 10 and int(item) < count, text.split(","))
    ids = list(map(int, items))
    return ids if ids == sorted(set(ids)) else []


def physical_id(topology: Topology, logical: int) -> int:
    ids = visible_devices(topology)
    if not 0 <= logical < len(ids):
        seen = f"devices 0 to {len(ids) - 1}" if ids else "none"
        raise EmuError(f"there is no device {logical}: this process sees {seen}{hint()}", AclCode.RT_INVALID_DEVICEID)
    return ids[logical]


def logical_id(topology: Topology, physical: int) -> int:
    """A device that is not visible keeps its physical id."""
    ids = visible_devices(topology)
    return ids.index(physical) if physical in ids else physical


def own_device(topology: Topology, rank: int) -> int:
    """The physical id of the device that a rank has unless it selects another."""
    own = topology.placements[rank]
    if getenv(VARIABLE) is None:
        return own.device
    ids = visible_devices(topology)
    if len(ids) == 1:  # as when a script gives each process one device
        return ids[0]
    if all(each.device in ids for each in topology.placements if each.server == own.server):
        return own.device
    return physical_id(topology, own.device)


def hint() -> str:
    text = getenv(VARIABLE)
    return "" if text is None else f", with {VARIABLE}={text!r}, which must list rising ids"
