"""Where the members of a collective meet, so that their calls are compared before any data moves.

The last to arrive decides how many members have work to do. Only those are woken for it; the others sleep on until the
call is done. If the work is little, the last one does it on the spot.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from time import monotonic_ns
from typing import Protocol

from emu.comm.state import CommState
from emu.comm.waits import CommWait
from emu.evidence import roster
from emu.evidence.roster import ARRIVALS, ARRIVED, BROKEN_BY, NAPPING, PHASE, WORKED, WORKERS, WORKING
from emu.evidence.wait_table import WaitKind
from emu.ipc import futex, libc
from emu.ipc.parking import Sleeper, wake

_YIELD_NS, _NAP_NS = 1_000_000, 200_000_000
_YIELDERS_PER_CORE = 8  # with more, a rank is given the core many times before the last has come
_YIELDS_PER_LOOK_AT_THE_CLOCK = range(16)
_STORES_ARE_ORDERED = os.uname().machine == "x86_64"  # elsewhere, only taking the lock makes the results visible


class Meeting(Protocol):
    number: int  # of the call, from 1
    site: int
    name: int
    ident: int

    def publish(self) -> None:
        """With the lot locked: write this member's call where the others can read it."""

    def decide(self) -> int:
        """With the lot locked, once all have published: how many members are to work. With 0, this one does it all."""

    def share(self) -> Callable[[], object]:
        """This member's work, ready to run."""


class Rendezvous:
    """One member's side. Its calls come here one at a time."""

    def __init__(self, comm_state: CommState) -> None:
        self.comm_state, self._lot, self._header, self._row = (
            comm_state,
            comm_state.lot,
            comm_state.header,
            comm_state.row,
        )
        self._phase_at = comm_state.roster.address_of(PHASE)
        self._sleep = futex.sleep_on(self._phase_at)
        self._bit = 1 << min(comm_state.index, 31)
        self._rouses = 0  # the bits of the nappers to wake once the lot is unlocked
        self._yields_for = _YIELD_NS if comm_state.size <= _YIELDERS_PER_CORE * (os.cpu_count() or 1) else 0
        self.is_worker = False
        self.is_committed = False  # in a step that can be neither left nor repeated
        self.target = 0  # the phase that it waits for

    @functools.cached_property
    def _yield(self) -> Callable[[], object]:
        """Python's own is quicker, but keeps the GIL from members that are threads of this process."""
        whos = self.comm_state.roster.column(roster.WHO)
        return os.sched_yield if all(whos) and whos.count(self._row[roster.WHO]) == 1 else libc.sched_yield

    def pass_through(self, meeting: Meeting) -> bool:
        wait = _RendezvousWait(self, meeting)
        self.comm_state.rank_context.block(wait)
        if self.is_worker:
            self._work(meeting)
            self.comm_state.rank_context.block(wait)
        return True

    def hurry(self, meeting: Meeting) -> bool:
        """The same on a host thread, but giving up after a moment. ``pass_through`` can go on from there.

        It is not on the wait board meanwhile, so the diagnosis takes the thread to be running.
        """
        lot = self._lot
        while True:
            try:
                if not lot.take(0.01):
                    return False
                sleepers = self.advance(meeting)
            finally:
                lot.give_if_held()
            if self._rouses:
                self.rouse()
            if sleepers:
                wake(sleepers)
            if self.is_worker:
                self._work(meeting)
            elif sleepers is not None:
                return True
            elif not self._await_phase():
                return False
            elif _STORES_ARE_ORDERED and self._header[PHASE] >= 2 * meeting.number:
                return True

    def _await_phase(self) -> bool:
        """While calls are small, peers come sooner than a wake-up. Beside real work, yielding takes half a core."""
        header, target = self._header, self.target
        started = monotonic_ns()
        while (phase := header[PHASE]) < target:
            waited = monotonic_ns() - started
            if waited < self._yields_for and not header[WORKERS]:
                give_way = self._yield
                for _ in _YIELDS_PER_LOOK_AT_THE_CLOCK:
                    give_way()
                    if header[PHASE] >= target:
                        return True
            elif waited > _NAP_NS or header[BROKEN_BY]:
                return False
            else:
                header[NAPPING] = 1  # without the lock, a waker can miss this; that costs a nap and no more
                self._sleep(phase, libc.timespec(*divmod(started + _NAP_NS, 1_000_000_000)), None, self._bit)
        return True

    def advance(self, meeting: Meeting) -> list[Sleeper] | None:
        """With the lot locked. None if there is nothing to do until the phase is ``target``."""
        header, row, number = self._header, self._row, meeting.number
        if header[PHASE] >= 2 * number:
            return []
        comm_state = self.comm_state
        if header[BROKEN_BY]:
            raise comm_state.broken()
        sleepers = []
        if row[ARRIVED] < number:
            meeting.publish()
            row[ARRIVED] = number
            header[ARRIVALS] += 1
        if header[ARRIVALS] == comm_state.size:  # also on a second try, if Ctrl-C came during the first
            workers = meeting.decide()
            share = None if workers else meeting.share()
            self.is_committed, header[ARRIVALS], header[WORKERS], header[WORKING] = True, 0, workers, workers
            if share:
                share()
            sleepers = self._open(2 * number - bool(workers), workers or comm_state.size)
            self.is_committed = False
            if share:
                return sleepers
        if header[PHASE] < 2 * number - 1:
            self.target = 2 * number - 1
            return None
        if comm_state.index < header[WORKERS] and row[WORKED] < number:
            self.is_worker = True
            return sleepers
        wake(sleepers)
        self.target = 2 * number
        return None

    def _open(self, phase: int, members: int) -> list[Sleeper]:
        """With the lot locked: begin a phase that concerns the first ``members``."""
        header = self._header
        header[PHASE] = phase
        if header[NAPPING] or header[WORKERS]:
            header[NAPPING], self._rouses = 0, (1 << min(members, 32)) - 1
        return [] if self._lot.is_empty else self._lot.unpark_range(0, members)

    def rouse(self) -> None:
        if bits := self._rouses:
            self._rouses = 0
            futex.wake(self._phase_at, bits)

    def _work(self, meeting: Meeting) -> None:
        comm_state, header, lot = self.comm_state, self._header, self._lot
        share = meeting.share()
        self.is_committed, self.is_worker = True, False
        share()
        try:
            if not lot.take(0.01):
                comm_state.rank_context.lock(lot, meeting.site)
            self._row[WORKED] = meeting.number
            header[WORKING] -= 1
            sleepers = [] if header[WORKING] else self._open(2 * meeting.number, comm_state.size)
            self.is_committed = False
        finally:
            lot.give_if_held()
        self.rouse()
        wake(sleepers)


class _RendezvousWait(CommWait):
    kind = WaitKind.COLLECTIVE

    def __init__(self, rendezvous: Rendezvous, meeting: Meeting) -> None:
        super().__init__(rendezvous.comm_state, meeting.site)
        self._rendezvous, self._meeting = rendezvous, meeting
        self.name, self.ident, self.tag = meeting.name, meeting.ident, self.comm_state.index

    def advance(self) -> list[Sleeper] | None:
        sleepers = self._rendezvous.advance(self._meeting)
        self._rendezvous.rouse()
        self.target = self._rendezvous.target
        return sleepers

    def awaited(self) -> Iterable[int]:
        return range(self.comm_state.size)

    def describe(self) -> str:
        number = self._meeting.number
        late = [index for index, at in enumerate(self.comm_state.roster.column(roster.ARRIVED)) if at < number]
        return f"call {number} on communicator {self.comm_state.name!r}" + (
            f", to which its rank {late[0]} has not come" if late else ""
        )
