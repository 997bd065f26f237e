"""How members of a communicator hand each other keys. Between two members, the nth offer meets the nth."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from emu.comm.state import CommState
from emu.comm.waits import TRANSFER_TAGS, CommWait
from emu.errors import EmuError, HcclCode
from emu.evidence.roster import BROKEN_BY, MAILBOX_WORDS, PROGRESS
from emu.evidence.wait_table import TimeoutSource, WaitKind
from emu.ipc import files
from emu.ipc.parking import Sleeper, wake

_OFFERS = MAILBOX_WORDS - 1  # the word of a mailbox that counts them


class HandleExchange:
    """Making one does not block. ``what`` names the call that the peers must make too."""

    def __init__(self, comm_state: CommState, what: str, values: Mapping[int, object]) -> None:
        self.comm_state, self._what, self._site = comm_state, what, comm_state.rank_context.strings.caller()
        self._numbers: dict[int, int] = {}
        sleepers = []
        with comm_state.rank_context.holding(comm_state.lot, self._site):
            for peer, value in values.items():
                mailbox = comm_state.roster.mailbox(comm_state.index, peer)
                number = self._numbers[peer] = mailbox[_OFFERS] + 1
                files.write(self._file(comm_state.index, peer, number), json.dumps([what, value]).encode(), 0)
                mailbox[_OFFERS] = number
                comm_state.roster.row(peer)[PROGRESS] += 1
                sleepers += comm_state.lot.unpark(TRANSFER_TAGS + peer)
        wake(sleepers)

    def _file(self, sender: int, receiver: int, number: int) -> str:
        uid = self.comm_state.roster.uid
        return self.comm_state.rank_context.job.file(
            f"offer-{uid.rank:x}-{uid.serial:x}-{sender}-{receiver}-{number}", uid.job
        )

    def arrived(self) -> list[int]:
        """With the lot locked: of the peers whose answers are yet to be read."""
        comm_state = self.comm_state
        return [
            peer for peer, n in self._numbers.items() if comm_state.roster.mailbox(peer, comm_state.index)[_OFFERS] >= n
        ]

    def answers(self) -> Iterator[tuple[int, Any]]:
        """Each peer's own offer, as it comes."""
        comm_state = self.comm_state
        while self._numbers:
            wait = _Answers(self)
            comm_state.rank_context.block(wait)
            for peer in wait.arrived:
                name = self._file(peer, comm_state.index, self._numbers.pop(peer))
                what, answer = json.loads(files.read(name) or b'["nothing", null]')
                files.unlink(name)
                if what != self._what:
                    raise EmuError(
                        f"on communicator {comm_state.name!r}, "
                        f"rank {comm_state.job_rank(comm_state.index)} came to {self._what}, "
                        f"but rank {comm_state.job_rank(peer)} to {what} (EI0005)",
                        HcclCode.PARA,
                    )
                yield peer, answer

    def settle(self, take: Callable[[int, Any], object]) -> None:
        """Give each answer to ``take``. Then wait until the peers have done the same: till then we must not leave."""
        receipts = []
        for peer, answer in self.answers():
            take(peer, answer)
            receipts.append(HandleExchange(self.comm_state, f"finish: {self._what}", {peer: None}))
        for receipt in receipts:
            list(receipt.answers())

    def discard(self) -> None:
        """Remove the answers that were never read."""
        for peer, number in self._numbers.items():
            files.unlink(self._file(peer, self.comm_state.index, number))


class _Answers(CommWait):
    kind, code, timeout_source = WaitKind.OFFER, HcclCode.TIMEOUT, TimeoutSource.CONNECT

    def __init__(self, offer: HandleExchange) -> None:
        comm_state = offer.comm_state
        super().__init__(comm_state, offer._site)
        self._offer, self.tag, self.timeout = offer, TRANSFER_TAGS + comm_state.index, comm_state.connect_timeout
        self.arrived: list[int] = []

    def advance(self) -> list[Sleeper] | None:
        comm_state, self.arrived = self.comm_state, self._offer.arrived()
        if self.arrived:
            return []
        if comm_state.header[BROKEN_BY]:
            raise comm_state.broken()
        self.name = comm_state.rank_context.strings.intern(json.dumps([self._offer._what, list(self.awaited())]))
        self.target = comm_state.row[PROGRESS] + 1
        return None

    def awaited(self) -> Iterable[int]:
        return self._offer._numbers

    def describe(self) -> str:
        return f"its peers to {self._offer._what}"
