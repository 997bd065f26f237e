"""What lasts only until its device is reset, which happens when the device's last context goes."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, NamedTuple

from emu.errors import AclCode, EmuError
from emu.runtime.device import Device

if TYPE_CHECKING:
    from emu.acl.state import AclContext


class Reset(NamedTuple):
    """One reset of a device."""

    device: Device
    site: int  # of the call that ended the last context
    call: str  # its name

    def error(self, subject: str) -> EmuError:
        line = self.device.device_context.rank_context.strings.line(self.site)
        where = f" at {line}" if line else ""
        message = f"{subject} is no longer valid: device {self.device.id} was reset{where}, by {self.call}"
        return EmuError(message, AclCode.RT_INVALID_HANDLE)


class OpenDevice:
    """A device from its first context until its reset. It owns the resources that were made on it in that time.

    Any thread may use it. The runtime's lock guards ``contexts`` and ``reset``.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.contexts: set[AclContext] = set()
        self.reset: Reset | None = None
        self._lock = threading.Lock()
        self._resources: dict[Resource, None] = {}  # oldest first

    def adopt(self, resource: Resource) -> None:
        with self._lock:
            reset = self.reset
            if reset is None:
                self._resources[resource] = None
                return
        resource.release()  # another thread has reset the device while this one was making the resource
        raise reset.error("this thread's context")

    def disown(self, resource: Resource) -> bool:
        """True for only one caller, which must then release the resource."""
        with self._lock:
            is_owned = resource in self._resources
            self._resources.pop(resource, None)
        return is_owned

    def resources(self) -> list[Resource]:
        with self._lock:
            return list(self._resources)


class Resource:
    """What a handle stands for, if a reset releases it. The handle can still be destroyed afterwards, but not used."""

    def __init__(self, open_device: OpenDevice) -> None:
        self.open_device = open_device

    def close(self) -> None:
        """Release it, unless a reset or another thread has. This may wait, so the caller must hold no lock."""
        if self.open_device.disown(self):
            self.release()

    def release(self) -> None:
        """Give back what it holds. It is called once."""
        raise NotImplementedError
