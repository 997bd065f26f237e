"""What a primitive tells ``RankContext.block`` about one wait."""

from __future__ import annotations

import math

from emu.errors import AclCode, EmuError
from emu.evidence.wait_table import ActorSlot, PostedWait, TimeoutSource, WaitKind
from emu.ipc.mutex import Mutex
from emu.ipc.names import Uid
from emu.ipc.parking import ParkingLot, Sleeper, wake
from emu.ipc.semaphore import Semaphore

# A shared mutex is held for microseconds. One that is held longer belongs to a rank that is stopped or starved, and
# the wait for it must honour timeouts like any other.
LOCK_PATIENCE = 0.05
BACKSTOP = 2.0


class Wait:
    """One wait of one thread, from its first attempt to its end. Only that thread touches it.

    A subclass says how to try, in ``attempt``. It also says, for diagnosis, which counter must reach which value:
    ``home`` and ``index`` locate the counter, and ``target`` is the value. ``PostedWait`` explains the other fields.
    """

    kind: WaitKind
    code: int = AclCode.RT_TASK_TIMEOUT  # of the error when the wait times out or is found stuck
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
    # Whoever ends a wait wakes its sleeper. The backstop covers a waker that died between the two.
    backstop = BACKSTOP
    retry = 0.005  # seconds between attempts while target is 0
    shared_semaphore: Semaphore | None = None  # to sleep on instead of the actor's own
    is_safe_point = True

    def looks_blocked(self) -> bool:
        """A guess, without the lock, that an attempt would fail now but might not in some microseconds."""
        return False

    def attempt(self, semaphore: Semaphore) -> bool:
        """Finish the wait if that is possible. If not, set ``target`` and see to it that ``semaphore`` will be posted.

        With ``target`` 0, nothing need be posted: the next attempt follows shortly.
        """
        raise NotImplementedError

    def abandon(self, semaphore: Semaphore) -> bool:
        """Undo what the attempts arranged. True if it is too late for that, because the wait has succeeded."""
        return False

    def before_posting(self) -> None:
        """Most waits end before they are posted. A subclass may put off until now what only diagnosis needs."""

    def check_peers(self) -> None:
        """Called after each failed attempt of a posted wait. Raise if whoever is to end the wait has gone unnoticed."""

    def describe(self) -> str:
        """What is waited for, to follow "waiting for"."""
        raise NotImplementedError

    @property
    def is_task(self) -> bool:
        """Whether this is a stream's own wait, and not a call of host code."""
        return self.code == AclCode.RT_TASK_TIMEOUT

    def expired(self) -> EmuError:
        return EmuError(f"timed out after {self.timeout:g} s waiting for {self.describe()}", self.code)

    def to_post(self, actor: ActorSlot, since: int) -> PostedWait:
        home = self.home
        semaphore = actor.sleeps_on.uid
        return PostedWait(
            turn=actor.next_turn(),
            since=since,
            timeout=self.timeout,
            kind=self.kind,
            is_task=self.is_task,
            timeout_source=self.timeout_source,
            site=self.site,
            name=self.name,
            ident=self.ident,
            target=self.target,
            value=self.value,
            offset=self.offset,
            job=home.job,
            rank=home.rank,
            serial=home.serial,
            index_=self.index,
            semaphore_job=semaphore.job,
            semaphore_rank=semaphore.rank,
            semaphore_serial=semaphore.serial,
        )


class ParkedWait(Wait):
    """A wait on shared state that a parking lot guards. A subclass supplies ``advance``."""

    lot: ParkingLot
    tag: int  # by which the waker finds this sleeper in the lot
    is_parked = False

    def advance(self) -> list[Sleeper] | None:
        """With the lot locked: finish and return whom to wake, or set ``target`` and return None."""
        raise NotImplementedError

    def withdraw(self) -> bool:
        """With the lot locked: ``abandon`` what ``advance`` did."""
        return False

    def attempt(self, semaphore: Semaphore) -> bool:
        lot = self.lot
        if not lot.take(LOCK_PATIENCE):
            self.target = 0
            return False
        try:
            if self.is_parked:
                lot.leave(self.shared_semaphore or semaphore)
            sleepers = self.advance()
            if sleepers is None:
                self.is_parked = True
                lot.park(self.tag, self.shared_semaphore or semaphore)
                return False
        finally:
            lot.give()
        if sleepers:
            wake(sleepers)
        return True

    def abandon(self, semaphore: Semaphore) -> bool:
        if not (self.is_parked and self.lot.take(10 * LOCK_PATIENCE)):
            return False
        try:
            self.is_parked = False
            self.lot.leave(self.shared_semaphore or semaphore)
            return self.withdraw()
        finally:
            self.lot.give()


class LockWait(Wait):
    """For a shared mutex that was found busy. The thread may hold other locks, so this wait is no safe point."""

    kind = WaitKind.LOCK
    is_safe_point = False
    retry = 0.0  # an attempt sleeps, on the mutex itself

    def __init__(self, mutex: Mutex, site: int) -> None:
        self._mutex = mutex
        self._patience = LOCK_PATIENCE
        self.site = site
        self.home = Uid.find(mutex.segment.name)

    def attempt(self, semaphore: Semaphore) -> bool:
        patience = self._patience
        self._patience = min(2 * patience, 1.0)  # hundreds of threads that all look often would starve the holder
        return self._mutex.take(patience)

    def describe(self) -> str:
        return f"the lock of {self._mutex.segment.name}"
