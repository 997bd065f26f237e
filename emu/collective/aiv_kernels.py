"""The collectives as AIV kernels.

Block ``g * n + j`` deals with peer j, for the gth part of the data. A rank stages what others need in its own data
buffer and signals READY; they read it there and signal DONE. Data that does not fit goes in rounds. Reductions are
passed from block to block in rank order, so their results are those of the default algorithm.
"""

from collections.abc import Callable, Iterator

from emu.aiv.arguments import MAX_BLOCKS, ROUND_BITS
from emu.aiv.core import Core
from emu.collective.rules import OPS, UFUNCS
from emu.memory.buffer import Buffer

_READY, _DONE, _REDUCED, _TAKEN, _TURN = _KINDS = range(5)
_BROADCAST_FLAGS = MAX_BLOCKS * len(_KINDS)  # after all the others


class _BlockShare:
    """One block's part in a kernel: its peer, its group's share of the data, and its flags."""

    def __init__(self, core: Core, areas: int) -> None:
        """The group's share of each data buffer is cut into ``areas`` equal ones."""
        self.core = core
        self.rank = core.rank
        self.size = core.size
        self.groups = core.blocks // core.size
        self.group, self.peer = divmod(core.block, core.size)
        self.is_spare = self.group == self.groups  # the last of n + 1 blocks, which joins the last group
        if self.is_spare:
            self.group -= 1
        some = core.op.output if core.op.input is None else core.op.input
        assert some is not None
        self.input = some
        self.output = some if core.op.output is None else core.op.output
        self._areas = areas
        self.capacity = core.resource.buffer_size // (self.groups * areas) // 32 * 32 // some.dtype.itemsize
        self.value = core.tag  # what this round's signals write

    def share(self, count: int) -> tuple[int, int]:
        """The start and the end of the group's part of ``count`` elements."""
        return count * self.group // self.groups, count * (self.group + 1) // self.groups

    def rounds(self, length: int, step: int) -> Iterator[int]:
        for number, done in enumerate(range(0, length, step)):
            if length > step:
                self.value = (self.core.tag << ROUND_BITS) + number
            yield done

    def pieces(self, step: int) -> Iterator[tuple[int, int]]:
        """Start and length, in the call's count."""
        start, end = self.share(self.core.op.count)
        return ((start + done, min(step, end - start - done)) for done in self.rounds(end - start, step))

    def area(self, rank: int, index: int, count: int) -> Buffer:
        start = (self.group * self._areas + index) * self.capacity
        return self.core.data(rank, self.input.dtype)[start : start + count]

    def _flag(self, rank: int, kind: int, sender: int) -> Buffer:
        return self.core.flag(rank, (self.group * len(_KINDS) + kind) * self.size + sender)

    def signal(self, kind: int, *ranks: int) -> None:
        self.core.barrier()
        for rank in ranks:
            self.core.set_signal(self._flag(rank, kind, self.rank), self.value)

    def wait(self, kind: int, *ranks: int) -> None:
        for rank in ranks:
            self.core.wait_signal(self._flag(self.rank, kind, rank), self.value, writer=rank)

    def reduce_in_turn(self, result: Buffer, source: Buffer) -> None:
        """Reduce ``source`` into ``result``, once the previous peer's block has. The first peer's block copies."""
        core = self.core
        ufunc = UFUNCS[OPS.index(core.op.op)]
        if self.peer:
            core.wait_signal(self._flag(self.rank, _TURN, self.peer - 1), self.value, writer=self.rank)
        core.move_unchecked(result, source, (lambda dst, src: ufunc(dst, src, out=dst)) if self.peer else None)
        core.barrier()
        core.set_signal(self._flag(self.rank, _TURN, self.peer), self.value)

    def await_last_turn(self) -> None:
        """Without this, a block that is a round ahead could rewrite its turn's flag before the next block saw it."""
        self.core.wait_signal_ge(self._flag(self.rank, _TURN, self.size - 1), self.value, writer=self.rank)


def all_reduce(core: Core) -> None:
    whole = _BlockShare(core, 1)
    if core.alg.is_small_count and core.op.count <= whole.capacity:
        _all_reduce_whole(whole)
    else:
        _all_reduce_by_slices(_BlockShare(core, core.size + 1))


def _all_reduce_whole(b: _BlockShare) -> None:
    """Every rank reduces everything, in one round."""
    everyone = range(b.size)
    for at, count in b.pieces(b.capacity):
        if b.peer == 0:  # this block is the first to write the output, which may be the input
            b.core.move(b.area(b.rank, 0, count), b.input[at : at + count])
            b.signal(_READY, *everyone)
        b.wait(_READY, b.peer)
        b.reduce_in_turn(b.output[at : at + count], b.area(b.peer, 0, count))
        b.signal(_DONE, b.peer)
        if b.peer == 0:
            b.wait(_DONE, *everyone)


def _all_reduce_by_slices(b: _BlockShare) -> None:
    """Rank j reduces slice j, and then all fetch it."""
    for at, count in b.pieces(b.capacity * b.size):
        start, end = (at + count * each // b.size for each in (b.peer, b.peer + 1))
        own = count * (b.rank + 1) // b.size - count * b.rank // b.size
        b.core.move(b.area(b.rank, b.peer, end - start), b.input[start:end])
        b.signal(_READY, b.peer)
        b.wait(_READY, b.peer)
        b.reduce_in_turn(b.area(b.rank, b.size, own), b.area(b.peer, b.rank, own))
        if b.peer == b.size - 1:
            b.signal(_REDUCED, *range(b.size))
        b.wait(_REDUCED, b.peer)
        b.core.move(b.output[start:end], b.area(b.peer, b.size, end - start))
        b.signal(_TAKEN, b.peer)
        if b.peer == 0:  # this block is the first to write the result's area again
            b.wait(_TAKEN, *range(b.size))


def reduce_scatter(core: Core) -> None:
    b = _BlockShare(core, core.size)
    for at, count in b.pieces(b.capacity):
        b.core.move(b.area(b.rank, b.peer, count), b.input[b.peer * core.op.count + at :][:count])
        b.signal(_READY, b.peer)
        b.wait(_READY, b.peer)
        if b.peer == 0:  # in place, the output is the input that this rank stages for itself
            b.wait(_READY, b.rank)
        b.reduce_in_turn(b.output[at : at + count], b.area(b.peer, b.rank, count))
        b.signal(_DONE, b.peer)
        b.wait(_DONE, b.peer)
        b.await_last_turn()


def all_gather(core: Core) -> None:
    b = _BlockShare(core, 1)
    stages = b.is_spare or (core.blocks == b.size and b.peer == b.rank)
    for at, count in b.pieces(b.capacity):
        if stages:
            core.move(b.area(b.rank, 0, count), b.input[at : at + count])
            b.signal(_READY, *range(b.size))
        if not b.is_spare:
            b.wait(_READY, b.peer)
            core.move(b.output[b.peer * core.op.count + at :][:count], b.area(b.peer, 0, count))
            b.signal(_DONE, b.peer)
        if stages:
            b.wait(_DONE, *range(b.size))


def broadcast(core: Core) -> None:
    """Block j deals with slice j. A rank that is not the root can run ahead, so no other kernel shares these flags."""
    b = _BlockShare(core, core.size)
    root = core.op.root
    others = [rank for rank in range(b.size) if rank != root]

    def flag(rank: int, kind: int, sender: int) -> Buffer:
        return core.flag(rank, _BROADCAST_FLAGS + (2 * core.block + kind) * b.size + sender)

    for at, count in b.pieces(b.capacity * b.size):
        start, end = (at + count * each // b.size for each in (b.peer, b.peer + 1))
        if b.rank == root:
            core.move(b.area(root, b.peer, end - start), b.input[start:end])
            core.barrier()
            for rank in others:
                core.set_signal(flag(rank, _READY, root), b.value)
            for rank in others:
                core.wait_signal(flag(root, _DONE, rank), b.value, writer=rank)
        else:
            core.wait_signal(flag(b.rank, _READY, root), b.value, writer=root)
            core.move(b.output[start:end], b.area(root, b.peer, end - start))
            core.barrier()
            core.set_signal(flag(root, _DONE, b.rank), b.value)


def all_to_all(core: Core) -> None:
    b = _BlockShare(core, core.size)
    extra = core.extra
    if extra.send_counts:
        sent = extra.send_counts[b.peer]
        sent_at = extra.send_displs[b.peer]
        wanted = extra.recv_counts[b.peer]
        wanted_at = extra.recv_displs[b.peer]
    else:
        sent = wanted = core.op.count
        sent_at = wanted_at = core.op.count * b.peer
    out_start, out_end = b.share(sent)
    in_start, in_end = b.share(wanted)
    for done in b.rounds(max(out_end - out_start, in_end - in_start), b.capacity):
        going = b.input[sent_at + out_start : sent_at + out_end][done : done + b.capacity]
        coming = b.output[wanted_at + in_start : wanted_at + in_end][done : done + b.capacity]
        core.move(b.area(b.rank, b.peer, going.size), going)
        b.signal(_READY, b.peer)
        b.wait(_READY, b.peer)
        core.move(coming, b.area(b.peer, b.rank, coming.size))
        b.signal(_DONE, b.peer)
        b.wait(_DONE, b.peer)


KERNELS: dict[str, Callable[[Core], None]] = {
    "all_reduce": all_reduce,
    "reduce_scatter": reduce_scatter,
    "all_gather": all_gather,
    "broadcast": broadcast,
    "all_to_all": all_to_all,
    "all_to_all_v": all_to_all,
    "all_to_all_vc": all_to_all,
}
