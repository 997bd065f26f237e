"""Whether a collective runs as an AIV kernel, and as which: the vendor's rules for single-operator mode. Pure."""

import math
from typing import NamedTuple

from emu.aiv.arguments import MAX_BLOCKS
from emu.memory.reduce import ATOMIC_TYPES

K = 1 << 10
M = 1 << 20
MAX_RANKS = 16
_BUILT = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "all_to_all_v", "all_to_all_vc", "broadcast")


class Setting(NamedTuple):
    soc: str
    ranks: int
    is_one_mesh: bool  # on one server, with no PCIe between its devices
    buffer_bytes: int
    deterministic: bool
    only: bool  # the size limits do not apply


class Choice(NamedTuple):
    variant: str
    blocks: int


def unfit(setting: Setting) -> str:
    """Why no call of the communicator can run as a kernel; empty if some can."""
    if setting.soc not in ("910B", "910_93"):
        return f"it is not built for the {setting.soc}"
    if not (setting.is_one_mesh and 1 < setting.ranks <= MAX_RANKS):
        return f"it is built for one mesh of 2 to {MAX_RANKS} ranks"
    return ""


def choose(setting: Setting, operation: str, nbytes: int, dtype: str, op: str | None) -> Choice | str:
    """``nbytes`` are those of the call's count. A string says why the call has no kernel."""
    if reason := unfit(setting):
        return reason
    if operation not in _BUILT:
        return f"{operation} has no kernel"
    if op is not None and (op == "prod" or dtype not in ATOMIC_TYPES):
        return f"no kernel does {op} of {dtype}"
    least = _least_buffer_bytes(setting, operation)
    if setting.buffer_bytes < least:
        return f"HCCL_BUFFSIZE is below {least // M}"
    most = _limit_on_a2(setting, operation) if setting.soc == "910B" else _limit_on_a3(setting, operation)
    if not setting.only and nbytes > most:
        return f"the size is above the limit of {most} bytes"
    if "reduce" not in operation:
        return _movement_variant(setting, operation, nbytes)
    if setting.deterministic:
        return _deterministic_variant(setting, operation, nbytes)
    return _reduction_variant(setting, operation, nbytes)


def _least_buffer_bytes(setting: Setting, operation: str) -> int:
    if operation.startswith("all_to_all"):
        return 8 * M
    if operation == "broadcast" or (operation == "all_reduce" and setting.soc == "910B"):
        return 16 * M
    return 0


def _limit_on_a2(setting: Setting, operation: str) -> float:
    if operation == "all_reduce":
        return 8 * M if setting.deterministic else math.inf
    if operation == "reduce_scatter":
        return 8 * M // setting.ranks if setting.deterministic else 256 * M
    if operation == "all_gather":
        return 256 * M
    return 4096 * M if operation == "broadcast" else math.inf


def _limit_on_a3(setting: Setting, operation: str) -> float:
    if operation == "all_reduce" and setting.deterministic:
        return 512 * K if setting.ranks <= 8 else 8 * M - 1
    if operation == "all_reduce":
        return setting.ranks * (M + 1) - 1
    if operation == "reduce_scatter":
        return (8 * M - 1) // setting.ranks if setting.deterministic else M
    if operation in ("all_gather", "all_to_all"):
        return 512 * K
    return 4096 * M if operation == "broadcast" else math.inf


def _deterministic_variant(setting: Setting, operation: str, nbytes: int) -> Choice:
    ranks = setting.ranks
    if setting.soc != "910B":
        return Choice("deterministic", ranks)
    total = nbytes * ranks if operation == "reduce_scatter" else nbytes
    if total < M:
        return Choice("deterministic small", 2 * ranks)
    if total <= 8 * M:
        return Choice("deterministic mid", 3 * ranks)
    return Choice("deterministic big", 3 * ranks)


def _reduction_variant(setting: Setting, operation: str, nbytes: int) -> Choice:
    if operation == "all_reduce":
        small_up_to = 64 * K
        mid_up_to = 16 * M - 1
    else:
        small_up_to = 190 * K
        mid_up_to = 2 * M if setting.soc == "910B" else M
    if nbytes <= small_up_to:
        return Choice("small", setting.ranks)
    if nbytes <= mid_up_to:
        return Choice("mid", setting.ranks)
    return Choice("big", 2 * setting.ranks)


def _movement_variant(setting: Setting, operation: str, nbytes: int) -> Choice:
    ranks = setting.ranks
    if operation == "all_gather":
        return Choice("small", ranks) if nbytes <= 700 * K else Choice("big", ranks + 1)
    if operation == "broadcast":
        return Choice("small" if nbytes <= 190 * K else "big", ranks)
    if operation == "all_to_all_v":
        if setting.soc == "910B":
            return Choice("v", 2 * ranks)
        return Choice("v", 4 * ranks if 4 * ranks <= MAX_BLOCKS else 3 * ranks)
    if operation == "all_to_all" and nbytes < 512 * K:
        return Choice("small", ranks)
    return Choice("vc", 2 * ranks)
