"""The host-side all-gather and barrier."""

from __future__ import annotations

import pickle
import struct
import threading
from typing import Any

from emu.core.exports import mark_sent_in_job
from emu.core.rank_context import RankContext
from emu.core.waits import ParkedWait
from emu.errors import AclCode, EmuError
from emu.evidence.sync_trace import RECENT
from emu.evidence.wait_table import WaitKind
from emu.ipc import files
from emu.ipc.parking import Sleeper
from emu.job.job import Row, Shared

MAX_ROUND_BYTES = 1 << 30
_PART = struct.Struct("<QQ")  # rank and length, before each payload in a round's file


class Exchange:
    """Rounds in which every rank takes part. Each round's payloads are appended to one file, which all then read."""

    def __init__(self, rank_context: RankContext) -> None:
        self._rank_context = rank_context
        self._lot = rank_context.job.lot()
        self._busy = threading.Lock()

    def barrier(self, timeout: float) -> None:
        if ranks := sorted(self._meet(b"", timeout)):
            raise _mismatch(self._rank_context, "emu.barrier()", ranks[0], "emu.exchange()")

    def all_gather(self, value: Any, timeout: float) -> list[Any]:
        try:
            payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise EmuError(f"emu.exchange() cannot pickle this value: {error}") from error
        mark_sent_in_job(self._rank_context, payload)
        parts = self._meet(payload, timeout)
        size = self._rank_context.job.size
        if len(parts) < size:
            raise _mismatch(self._rank_context, "emu.exchange()", min(set(range(size)) - set(parts)), "emu.barrier()")
        return [pickle.loads(parts[rank]) for rank in range(size)]

    def _meet(self, payload: bytes, timeout: float) -> dict[int, memoryview]:
        rank_context = self._rank_context
        rank_context.check()
        if not self._busy.acquire(blocking=False):
            raise EmuError(f"another thread of rank {rank_context.rank} is already in emu.exchange() or emu.barrier()")
        try:
            wait = _Round(rank_context, payload)
            wait.lot, wait.timeout, wait.site = self._lot, timeout, rank_context.strings.caller()
            key = ("round", rank_context.job.words[Shared.ROUNDS] + 1)  # it cannot end without us
            if rank_context.sync_trace:
                rank_context.sync_trace.release(key, RECENT)
            rank_context.block(wait)
            if rank_context.sync_trace:
                rank_context.sync_trace.acquire(key, RECENT)
            data = memoryview(files.read(_round_file(rank_context, wait.number)))
        finally:
            self._busy.release()
        parts = {}
        while data:
            rank, length = _PART.unpack_from(data)
            parts[rank] = data[_PART.size : _PART.size + length]
            data = data[_PART.size + length :]
        return {rank: part for rank, part in parts.items() if part}


class _Round(ParkedWait):
    code = AclCode.WAIT_TIMEOUT
    tag = 0

    def __init__(self, rank_context: RankContext, payload: bytes) -> None:
        self._rank_context = rank_context
        self._payload = payload
        self.kind = WaitKind.EXCHANGE if payload else WaitKind.BARRIER
        self.number = 0

    def advance(self) -> list[Sleeper] | None:
        rank_context, words = self._rank_context, self._rank_context.job.words
        if not self.number:
            self.number = words[Shared.ROUNDS] + 1
        if words[Shared.ROUNDS] >= self.number:
            return []
        if rank_context.row[Row.ARRIVED] != self.number:
            if self._payload:
                self._append(self._payload)
            rank_context.row[Row.ARRIVED] = self.number
        if self._missing():
            self.target = self.number
            return None
        files.unlink(_round_file(rank_context, self.number - 1))  # every rank has read it, or it would not be here
        words[Shared.EXCHANGE_BYTES] = 0
        words[Shared.ROUNDS] = self.number
        return self.lot.unpark(self.tag)

    def withdraw(self) -> bool:
        """Take the arrival back, so that the call can be made again."""
        if self._rank_context.job.words[Shared.ROUNDS] >= self.number:
            return True
        self._rank_context.row[Row.ARRIVED] = self.number - 1
        if self._payload:
            self._append(b"")
        return False

    def describe(self) -> str:
        missing = self._missing()
        names = ", ".join(map(str, missing[:8])) + (", ..." if len(missing) > 8 else "")
        return f"rank{'s' * (len(missing) != 1)} {names} to call emu.{self.kind.name.lower()}()"

    def _missing(self) -> list[int]:
        arrived = self._rank_context.job.column(Row.ARRIVED)
        return [] if min(arrived) >= self.number else [r for r, at in enumerate(arrived) if at < self.number]

    def _append(self, payload: bytes) -> None:
        words = self._rank_context.job.words
        at, name = words[Shared.EXCHANGE_BYTES], _round_file(self._rank_context, self.number)
        if payload and at + len(payload) > MAX_ROUND_BYTES:
            raise EmuError("one emu.exchange() carries at most 1 GiB from all ranks; export a buffer instead")
        try:
            files.write(name, _PART.pack(self._rank_context.rank, len(payload)) + payload, at)
        except EmuError:
            files.truncate(name, at)
            raise
        words[Shared.EXCHANGE_BYTES] = at + _PART.size + len(payload)


def _round_file(rank_context: RankContext, number: int) -> str:
    return rank_context.job.file(f"exchange-{number}")


def _mismatch(rank_context: RankContext, mine: str, peer: int, theirs: str) -> EmuError:
    return EmuError(f"rank {rank_context.rank} called {mine} where rank {peer} called {theirs}")
