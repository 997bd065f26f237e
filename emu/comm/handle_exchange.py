"""How members of a communicator hand each other keys. Between two members, the nth offer meets the nth."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from emu.comm.state import Group
from emu.comm.waits import TRANSFER_TAGS, GroupWait
from emu.errors import EmuError, HcclCode
from emu.evidence.roster import BROKEN_BY, MAILBOX_WORDS, PROGRESS
from emu.evidence.wait_table import Limit, WaitKind
from emu.ipc import files
from emu.ipc.parking import Sleeper, wake

_OFFERS = MAILBOX_WORDS - 1  # the word of a mailbox that counts them


class Offer:
    """Making one does not block. ``what`` names the call that the peers must make too."""

    def __init__(self, group: Group, what: str, values: Mapping[int, object]) -> None:
        self._group, self._what, self._site = group, what, group.member.texts.caller()
        self._numbers: dict[int, int] = {}
        sleepers = []
        with group.member.holding(group.lot, self._site):
            for peer, value in values.items():
                mailbox = group.roster.mailbox(group.index, peer)
                number = self._numbers[peer] = mailbox[_OFFERS] + 1
                files.write(self._file(group.index, peer, number), json.dumps([what, value]).encode(), 0)
                mailbox[_OFFERS] = number
                group.roster.row(peer)[PROGRESS] += 1
                sleepers += group.lot.unpark(TRANSFER_TAGS + peer)
        wake(sleepers)

    def _file(self, sender: int, receiver: int, number: int) -> str:
        uid = self._group.roster.uid
        return self._group.member.job.file(f"offer-{uid.rank:x}-{uid.serial:x}-{sender}-{receiver}-{number}", uid.job)

    def arrived(self) -> list[int]:
        """With the lot locked: of the peers whose answers are yet to be read."""
        group = self._group
        return [peer for peer, n in self._numbers.items() if group.roster.mailbox(peer, group.index)[_OFFERS] >= n]

    def answers(self) -> Iterator[tuple[int, Any]]:
        """Each peer's own offer, as it comes."""
        group = self._group
        while self._numbers:
            wait = _Answers(self)
            group.member.block(wait)
            for peer in wait.arrived:
                name = self._file(peer, group.index, self._numbers.pop(peer))
                what, answer = json.loads(files.read(name) or b'["nothing", null]')
                files.unlink(name)
                if what != self._what:
                    raise EmuError(
                        f"on communicator {group.name!r}, rank {group.job_rank(group.index)} came to {self._what}, "
                        f"but rank {group.job_rank(peer)} to {what} (EI0005)",
                        HcclCode.PARA,
                    )
                yield peer, answer

    def settle(self, take: Callable[[int, Any], object]) -> None:
        """Give each answer to ``take``. Then wait until the peers have done the same: till then we must not leave."""
        receipts = []
        for peer, answer in self.answers():
            take(peer, answer)
            receipts.append(Offer(self._group, f"finish: {self._what}", {peer: None}))
        for receipt in receipts:
            list(receipt.answers())

    def discard(self) -> None:
        """Remove the answers that were never read."""
        for peer, number in self._numbers.items():
            files.unlink(self._file(peer, self._group.index, number))


class _Answers(GroupWait):
    kind, code, limit = WaitKind.OFFER, HcclCode.TIMEOUT, Limit.CONNECT

    def __init__(self, offer: Offer) -> None:
        group = offer._group
        super().__init__(group, offer._site)
        self._offer, self.tag, self.timeout = offer, TRANSFER_TAGS + group.index, group.connect_timeout
        self.arrived: list[int] = []

    def advance(self) -> list[Sleeper] | None:
        group, self.arrived = self.group, self._offer.arrived()
        if self.arrived:
            return []
        if group.header[BROKEN_BY]:
            raise group.broken()
        self.name = group.member.texts.intern(json.dumps([self._offer._what, list(self.awaited())]))
        self.target = group.row[PROGRESS] + 1
        return None

    def awaited(self) -> Iterable[int]:
        return self._offer._numbers

    def describe(self) -> str:
        return f"its peers to {self._offer._what}"
