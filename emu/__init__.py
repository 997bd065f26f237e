"""Run multi-device Ascend host code on any Linux machine.

Names load at first use, so that importing the package costs nothing. PYTEST_DONT_REWRITE: it has no test code.
"""

import atexit as _atexit
import sys as _sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from emu.errors import EmuError
    from emu.hccl.communicator import Communicator, world
    from emu.memory.buffer import Buffer
    from emu.notify.event import Event
    from emu.notify.notify import Notify
    from emu.runtime.api import barrier, device, exchange, happens_after, happens_before, inject, rank, world_size
    from emu.runtime.device import Device
    from emu.stream.rdma import QueuePair, WorkRequest
    from emu.stream.stream import Stream
    from emu.testing.functions import run

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "Communicator",
    "Device",
    "EmuError",
    "Event",
    "Notify",
    "QueuePair",
    "Stream",
    "WorkRequest",
    "barrier",
    "device",
    "exchange",
    "happens_after",
    "happens_before",
    "inject",
    "rank",
    "run",
    "world",
    "world_size",
]

_HOMES = {
    "emu.errors": ("EmuError",),
    "emu.hccl.communicator": ("Communicator", "world"),
    "emu.memory.buffer": ("Buffer",),
    "emu.notify.event": ("Event",),
    "emu.notify.notify": ("Notify",),
    "emu.runtime.api": (
        "barrier",
        "device",
        "exchange",
        "happens_after",
        "happens_before",
        "inject",
        "rank",
        "world_size",
    ),
    "emu.runtime.device": ("Device",),
    "emu.stream.rdma": ("QueuePair", "WorkRequest"),
    "emu.stream.stream": ("Stream",),
    "emu.testing.functions": ("run",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(__import__(module, fromlist=names), name)
            return value
    raise AttributeError(f"module 'emu' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


@_atexit.register  # at import, so that it runs after the exit functions of the program, which may use its device
def _leave_job() -> None:
    if api := _sys.modules.get("emu.runtime.api"):
        api.at_exit()
