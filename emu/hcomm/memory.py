"""Memory that the members of a communicator share: each one's buffer, and symmetric windows."""

from emu.comm.handle_exchange import Offer
from emu.comm.state import Group, HasGroup, group_of
from emu.core.device_context import Handle
from emu.errors import EmuError, HcclCode
from emu.hcomm.constants import below
from emu.memory.buffer import Buffer, check_buffer


def own_buffer(group: Group) -> Buffer:
    return group.shared_buffer(f"HCCL buffer of rank {group.job_rank(group.index)}", 2 * group.config.buffer_bytes)


def buffer(comm: HasGroup) -> Buffer:
    """This rank's buffer, of twice ``HCCL_BUFFSIZE``, as bytes. It takes memory only where it is used."""
    return group_of(comm).part(own_buffer)


def export(group: Group, memory: Buffer, what: str) -> str:
    check_buffer(what, memory)
    if memory._region.owner != group.owner:
        raise EmuError(f"{what} takes memory of the communicator's own device", HcclCode.PARA)
    return memory.export()


class Window(Handle):
    """A buffer of the same size on every rank. Making one blocks until all ranks have."""

    def __init__(self, comm: HasGroup, memory: Buffer) -> None:
        group = group_of(comm)
        key, what = export(group, memory, "a window"), "register a symmetric window"
        peers = [peer for peer in range(group.size) if peer != group.index]
        self._buffers = [memory] * group.size

        def take(peer: int, answer: tuple[str, int]) -> None:
            if answer[1] != memory.nbytes:
                message = f"a window has {memory.nbytes} bytes here, but {answer[1]} on rank {group.job_rank(peer)}"
                raise EmuError(message, HcclCode.PARA)
            self._buffers[peer] = group.open(answer[0])

        Offer(group, what, dict.fromkeys(peers, (key, memory.nbytes))).settle(take)

    def peer(self, rank: int) -> Buffer:
        """That rank's buffer, for any task to use."""
        return self._buffers[below(len(self._buffers), rank, "the peer")]
