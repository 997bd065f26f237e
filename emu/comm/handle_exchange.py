"""How members of a communicator hand each other keys. Between two members, the nth offer meets the nth."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from emu.comm.state import CommState
from emu.comm.waits import TRANSFER_TAGS, CommWait
from emu.errors import EmuError, HcclCode
from emu.evidence.roster import BROKEN_BY, MAILBOX_WORDS, PROGRESS
from emu.evidence.wait_table import TimeoutSource, WaitKind
from emu.ipc import files
from emu.ipc.parking import Sleeper, wake

_OFFERS = MAILBOX_WORDS - 1  # the word of a mailbox that counts the sender's offers


class HandleExchange:
    """This member's offers to some peers, and the reading of theirs. Making one sends the offers, and does not block.

    ``what`` names the call that the peers must make too. ``take`` is given each peer's offer, once, and must not wait.
    With ``confirms``, ``complete`` also waits until the peers have taken ours, since a key dies with its owner.

    Any number of threads may be in ``complete``, and a handler may enter it again: whichever caller sees an offer
    first takes it for all. The lock is held for that, and never in a wait.
    """

    def __init__(
        self,
        comm_state: CommState,
        what: str,
        offers: Mapping[int, object],
        take: Callable[[int, Any], object] | None = None,
        *,
        confirms: bool = False,
    ) -> None:
        self.comm_state = comm_state
        self.what = what
        self.site = comm_state.rank_context.strings.caller()
        self._take = take
        self._confirms = confirms
        self._lock = threading.Lock()
        self._unread: dict[int, int] = {}  # by peer, the number of its offer that meets ours
        self._receipts: list[HandleExchange] = []
        self._refusal: EmuError | None = None
        sleepers = []
        with comm_state.rank_context.holding(comm_state.lot, self.site):
            for peer, offer in offers.items():
                mailbox = comm_state.roster.mailbox(comm_state.index, peer)
                number = self._unread[peer] = mailbox[_OFFERS] + 1
                files.write(self._file(comm_state.index, peer, number), json.dumps([what, offer]).encode(), 0)
                mailbox[_OFFERS] = number
                comm_state.roster.row(peer)[PROGRESS] += 1
                sleepers += comm_state.lot.unpark(TRANSFER_TAGS + peer)
        wake(sleepers)

    def complete(self) -> None:
        """Block until every peer's offer has been taken. After a timeout or Ctrl-C, it can be called again."""
        while self._unread:
            wait = _OfferWait(self)
            self.comm_state.rank_context.block(wait)
            with self._lock:
                if self._refusal:
                    raise self._refusal
                try:
                    for peer in wait.arrived:
                        if peer in self._unread:
                            self._read(peer)
                except EmuError as error:
                    self._refusal = error
                    raise
        for receipt in self._receipts:
            receipt.complete()

    @property
    def has_failed(self) -> bool:
        """Whether a peer's offer was refused. Then ``complete`` raises for good."""
        return self._refusal is not None or any(receipt.has_failed for receipt in self._receipts)

    def unread(self) -> list[int]:
        """The peers whose offers are yet to be taken."""
        return list(self._unread)

    def arrived(self) -> list[int]:
        """With the lot locked: those of ``unread`` that have made their offer."""
        mailbox = self.comm_state.roster.mailbox
        me = self.comm_state.index
        return [peer for peer, number in self._unread.copy().items() if mailbox(peer, me)[_OFFERS] >= number]

    def discard(self) -> None:
        """Remove the offers that were never read."""
        with self._lock:
            for peer, number in self._unread.items():
                files.unlink(self._file(peer, self.comm_state.index, number))

    def _read(self, peer: int) -> None:
        """With the exchange's lock held."""
        comm_state = self.comm_state
        name = self._file(peer, comm_state.index, self._unread[peer])
        what, offer = json.loads(files.read(name) or b'["nothing", null]')
        files.unlink(name)
        if what != self.what:
            raise EmuError(
                f"on communicator {comm_state.name!r}, "
                f"rank {comm_state.job_rank(comm_state.index)} came to {self.what}, "
                f"but rank {comm_state.job_rank(peer)} to {what} (EI0005)",
                HcclCode.PARA,
            )
        if self._take:
            self._take(peer, offer)
        if self._confirms:
            self._receipts.append(HandleExchange(comm_state, f"finish: {self.what}", {peer: None}))
        del self._unread[peer]  # last, since other callers return once nothing is unread

    def _file(self, sender: int, receiver: int, number: int) -> str:
        uid = self.comm_state.roster.uid
        name = f"offer-{uid.rank:x}-{uid.serial:x}-{sender}-{receiver}-{number}"
        return self.comm_state.rank_context.job.file(name, uid.job)


class _OfferWait(CommWait):
    """Until an unread offer has arrived, or other callers have read them all."""

    kind = WaitKind.OFFER
    code = HcclCode.TIMEOUT
    timeout_source = TimeoutSource.CONNECT

    def __init__(self, exchange: HandleExchange) -> None:
        comm_state = exchange.comm_state
        super().__init__(comm_state, exchange.site)
        self._exchange = exchange
        self.tag = TRANSFER_TAGS + comm_state.index
        self.timeout = comm_state.connect_timeout
        self.arrived: list[int] = []

    def advance(self) -> list[Sleeper] | None:
        comm_state = self.comm_state
        self.arrived = self._exchange.arrived()
        unread = self._exchange.unread()
        if self.arrived or not unread:
            return []
        if comm_state.header[BROKEN_BY]:
            raise comm_state.broken()
        self.name = comm_state.rank_context.strings.intern(json.dumps([self._exchange.what, unread]))
        self.target = comm_state.row[PROGRESS] + 1
        return None

    def awaited(self) -> Iterable[int]:
        return self._exchange.unread()

    def describe(self) -> str:
        return f"its peers to {self._exchange.what}"
