"""From a buffer to its location, which a member publishes, and from a location to the memory."""

from typing import Any

import numpy as np

from emu.collective.calls import NOWHERE, Location
from emu.comm.state import CommState
from emu.memory.buffer import Buffer
from emu.memory.reduce import Array


def location_of(buffer: Buffer | None) -> Location:
    return NOWHERE if buffer is None else Location(*buffer.region.arena.uid, buffer.offset, buffer.nbytes)


def memory_at(comm_state: CommState, location: Location, dtype: np.dtype[Any]) -> Array:
    arena = comm_state.arena(location.job, location.rank, location.serial)
    return arena.data[location.offset : location.offset + location.nbytes].view(dtype)
