"""Messages between two of our processes, such as a client and its fork server."""

from __future__ import annotations

import os
import pickle
import select
import struct
from typing import Any

_LENGTH = struct.Struct("Q")


class OwnedDescriptor:
    """A descriptor that we keep while the program runs.

    The program may close every descriptor, and reuse the number for a file of its own. So this remembers which file
    the number stood for, and closes no other.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._status: os.stat_result | None = os.fstat(fd)

    @property
    def is_open(self) -> bool:
        try:
            return self._status is not None and os.path.samestat(os.fstat(self.fd), self._status)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_open:
            os.close(self.fd)
        self._status = None


class MessagePipe(OwnedDescriptor):
    """One end of a socket pair that carries pickled messages. One thread uses it at a time."""

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        unsent = memoryview(_LENGTH.pack(len(data)) + data)
        while unsent:
            unsent = unsent[os.write(self.fd, unsent) :]

    def receive(self) -> Any:
        """Block until a message comes. Raises ``EOFError`` if the other end is closed."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def wait_for_message(self, seconds: float) -> bool:
        """Whether ``receive`` had something to return or raise within that time."""
        poll = select.poll()
        poll.register(self.fd, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            piece = os.read(self.fd, min(size - len(data), 1 << 20))
            if not piece:
                raise EOFError
            data += piece
        return data
