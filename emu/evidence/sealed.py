"""Self-validating records, which a reader can take without a lock."""

from __future__ import annotations

import struct
from typing import Any
from zlib import crc32

_CRC = struct.Struct("<I")


class Sealed:
    """A struct followed by its checksum. A torn, reordered or unwritten record reads as None."""

    def __init__(self, fields: str) -> None:
        self._body = struct.Struct("<" + fields)
        self.size = self._body.size + _CRC.size
        # The two steps of ``write``, for a hot path to call itself.
        self.pack = self._body.pack
        self.store = struct.Struct(f"<{self._body.size}sI").pack_into

    def write(self, memory: memoryview, at: int, *values: Any) -> None:
        body = self.pack(*values)
        self.store(memory, at, body, crc32(body))

    def read(self, data: bytes, at: int = 0) -> tuple[Any, ...] | None:
        end = at + self._body.size
        if len(data) < at + self.size or _CRC.unpack_from(data, end)[0] != crc32(data[at:end]):
            return None
        return self._body.unpack_from(data, at)
