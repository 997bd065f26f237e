"""Where the members of a collective meet, so that their calls are compared before any data moves.

The last to arrive decides how many members have work to do. Only those are woken for it; the others sleep on until the
call is done. If the work is little, the last one does it on the spot.
"""

from __future__ import annotations

from collections.abc import Iterable

from emu.comm.waits import CommWait
from emu.evidence.roster import ARRIVALS, ARRIVED, BROKEN_BY, PHASE, SHARERS, WORKED, WORKING
from emu.evidence.wait_table import WaitKind
from emu.ipc.parking import Sleeper, wake


class Rendezvous(CommWait):
    """One member's way through one call, on its stream's worker. A member's calls come here one at a time.

    The counter is the communicator's phase: 2n - 1 once all have arrived at call n, and 2n once that call is done.
    A subclass sets ``number``, sets ``tag`` to the member's index, and supplies the next three methods.
    """

    kind = WaitKind.COLLECTIVE
    number: int  # of the call on its communicator, from 1
    _has_share = False

    def publish(self) -> None:
        """With the lot locked: write this member's call where the others can read it."""
        raise NotImplementedError

    def decide(self) -> int:
        """With the lot locked, once all have published: how many sharers there are. With 0, this member works alone."""
        raise NotImplementedError

    def work(self) -> None:
        """Do this member's share."""
        raise NotImplementedError

    def attend(self) -> None:
        """Return once the call is done."""
        rank_context = self.comm_state.rank_context
        rank_context.block(self)
        if self._has_share:
            self._has_share = False
            self.work()
            self._finish_share()
            rank_context.block(self)

    def advance(self) -> list[Sleeper] | None:
        comm_state = self.comm_state
        header = comm_state.header
        number = self.number
        if header[PHASE] >= 2 * number:
            return []
        if header[BROKEN_BY]:
            raise comm_state.broken()
        sleepers = self._arrive() if comm_state.row[ARRIVED] < number else []
        if header[PHASE] >= 2 * number:
            return sleepers
        if header[PHASE] < 2 * number - 1:
            self.target = 2 * number - 1
            return None
        if comm_state.index < header[SHARERS] and comm_state.row[WORKED] < number:
            self._has_share = True
            return sleepers
        wake(sleepers)
        self.target = 2 * number
        return None

    def _arrive(self) -> list[Sleeper]:
        """With the lot locked. Returns whom to wake."""
        comm_state = self.comm_state
        header = comm_state.header
        self.publish()
        comm_state.row[ARRIVED] = self.number
        header[ARRIVALS] += 1
        if header[ARRIVALS] < comm_state.size:
            return []
        sharers = self.decide()
        header[ARRIVALS] = 0
        header[SHARERS] = header[WORKING] = sharers
        if sharers:
            header[PHASE] = 2 * self.number - 1
            return self.lot.unpark_range(0, sharers)
        self.work()
        header[PHASE] = 2 * self.number
        return self.lot.unpark_range(0, comm_state.size)

    def _finish_share(self) -> None:
        comm_state = self.comm_state
        header = comm_state.header
        with comm_state.rank_context.holding(self.lot, self.site):
            comm_state.row[WORKED] = self.number
            header[WORKING] -= 1
            if header[WORKING]:
                return
            header[PHASE] = 2 * self.number
            sleepers = self.lot.unpark_range(0, comm_state.size)
        wake(sleepers)

    def awaited(self) -> Iterable[int]:
        return range(self.comm_state.size)

    def describe(self) -> str:
        number = self.number
        text = f"call {number} on communicator {self.comm_state.name!r}"
        late = [index for index, arrived in enumerate(self.comm_state.roster.column(ARRIVED)) if arrived < number]
        return f"{text}, to which its rank {late[0]} has not come" if late else text
