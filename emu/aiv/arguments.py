"""What a kernel is launched with, grouped as in the vendor's ``hccl_aiv.h``."""

from collections.abc import Sequence
from typing import NamedTuple

from emu.memory.buffer import Buffer

MAX_BLOCKS = 48
TAGS = 1000
ROUND_BITS = 15  # a kernel that loops signals (tag << 15) + progress
MAX_TIMEOUT = 1091.0
FLAG_WORDS = 8


class OpArgs(NamedTuple):
    """The data type is that of the buffers."""

    input: Buffer | None = None
    output: Buffer | None = None
    count: int = 0  # type: ignore[assignment]
    op: str = "sum"
    root: int = 0
    cmd_type: str = ""
    is_op_base: bool = True


class TopoArgs(NamedTuple):
    rank: int
    rank_size: int
    dev_id: int
    server_id: int
    server_num: int
    dev_type: int
    identify: str


class ResourceArgs(NamedTuple):
    comm_tag: str
    buffers_in: Sequence[Buffer]  # every rank's data, as bytes
    buffers_out: Sequence[Buffer]  # and flags, as int32
    buffer_size: int
    num_blocks: int
    aiv_tag: int


class AlgArgs(NamedTuple):
    step: int = -1
    is_small_count: bool = False
    deterministic: int = 0
    exec_timeout: float | None = None  # None: HCCL_EXEC_TIMEOUT


class ExtraArgs(NamedTuple):
    """Of a V operation, in elements."""

    send_counts: Sequence[int] = ()
    send_displs: Sequence[int] = ()
    recv_counts: Sequence[int] = ()
    recv_displs: Sequence[int] = ()
