"""Which of a rank's operations each injected fault hits."""

import threading
from collections.abc import Callable

from emu.job.faults import ALLOCATION, Fault


class ArmedFaults:
    """One rank's. Operations count as the program issues them, so the same one is hit in every run."""

    def __init__(self, rank: int, on_fire: Callable[[str], None]) -> None:
        self.waiting: list[Fault] = []
        self._rank = rank
        self._on_fire = on_fire
        self._lock = threading.Lock()

    def arm(self, fault: Fault) -> None:
        if fault.values.get("rank", self._rank) == self._rank:
            self.waiting.append(fault)

    def due(self, kind: str, device: int, name: str) -> list[Fault]:
        """Count an operation, and return the faults that are to hit it."""
        facts = {"type": kind, "device": device, "name": name}
        with self._lock:
            for fault in self.waiting:
                if all(fault.values.get(key, value) == value for key, value in facts.items()):
                    fault.left -= (kind == ALLOCATION) == (fault.kind == "alloc")
            hits = [fault for fault in self.waiting if not fault.left]
            self.waiting = [fault for fault in self.waiting if fault.left]
        return hits

    def fire(self, fault: Fault) -> None:
        fault.fired = True
        self._on_fire(fault.spec)
