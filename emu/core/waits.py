"""What a primitive tells ``Member.block`` about one wait."""

from __future__ import annotations

import math

from emu.errors import AclCode, EmuError
from emu.evidence.wait_table import TimeoutSource, WaitKind
from emu.ipc.mutex import Mutex
from emu.ipc.names import Uid
from emu.ipc.parking import ParkingLot, Sleeper, wake
from emu.ipc.semaphore import Semaphore

# A lock is held for microseconds. One that is held longer belongs to a rank that is stopped or starved, and
# the wait for it must honour timeouts like any other.
LOCK_PATIENCE = 0.05
BACKSTOP = 2.0


class Wait:
    """The fields are those of ``board.Posted``."""

    kind: WaitKind
    code: int = AclCode.TASK_TIMEOUT  # of the error when it times out or is found stuck
    timeout = math.inf
    timeout_source = TimeoutSource.CALLER
    site = 0
    name = 0
    ident = 0
    home = Uid(0, 0, 0)
    index = 0
    target = 0
    value = 0
    offset = 0
    # Sleepers are woken by whoever ends their wait. This only covers one that died, or got Ctrl-C, before its post.
    backstop = BACKSTOP
    retry = 0.005  # seconds between attempts while target is 0
    shared_semaphore: Semaphore | None = None  # to sleep on instead of the actor's own

    def looks_blocked(self) -> bool:
        """A guess, without the lock, that an attempt would fail now but might not in some microseconds."""
        return False

    def attempt(self, semaphore: Semaphore) -> bool:
        """Finish the wait if that is possible. If not, set ``target`` and see to it that ``bell`` will be posted.

        With ``target`` 0, nothing need be posted: the next attempt follows shortly.
        """
        raise NotImplementedError

    def abandon(self, semaphore: Semaphore) -> bool:
        """Undo what the attempts arranged. True if it is too late for that, because the wait has succeeded."""
        return False

    def describe(self) -> str:
        """What it waits for, to follow "waiting for"."""
        raise NotImplementedError

    def expired(self) -> EmuError:
        return EmuError(f"timed out after {self.timeout:g} s waiting for {self.describe()}", self.code)


class ParkedWait(Wait):
    """A wait on shared state that a parking lot guards."""

    lot: ParkingLot
    tag: int
    _parked = False

    def advance(self) -> list[Sleeper] | None:
        """With the lot locked: finish and return whom to wake, or set ``target`` and return None."""
        raise NotImplementedError

    def withdraw(self) -> bool:
        """With the lot locked: ``abandon`` what ``advance`` did."""
        return False

    def attempt(self, semaphore: Semaphore) -> bool:
        lot = self.lot
        try:
            if not lot.take(LOCK_PATIENCE):
                self.target = 0
                return False
            if self._parked:
                lot.leave(self.shared_semaphore or semaphore)
            sleepers = self.advance()
            if sleepers is None:
                self._parked = True
                lot.park(self.tag, self.shared_semaphore or semaphore)
                return False
        finally:
            lot.give_if_held()
        if sleepers:
            wake(sleepers)
        return True

    def abandon(self, semaphore: Semaphore) -> bool:
        if not self._parked:
            return False
        try:
            if not self.lot.take(10 * LOCK_PATIENCE):
                return False
            self._parked = False
            self.lot.leave(self.shared_semaphore or semaphore)
            return self.withdraw()
        finally:
            self.lot.give_if_held()


class LockWait(Wait):
    kind = WaitKind.LOCK

    def __init__(self, mutex: Mutex, site: int) -> None:
        self._mutex = mutex
        self.site = site
        self.home = Uid.find(mutex.segment.name)

    def attempt(self, semaphore: Semaphore) -> bool:
        return self._mutex.take(LOCK_PATIENCE)

    def describe(self) -> str:
        return f"the lock of {self._mutex.segment.name}"
