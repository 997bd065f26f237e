"""Whether a collective runs as an AIV kernel, and as which: the vendor's rules for single-operator mode. Pure."""

from typing import NamedTuple

from emu.aiv.arguments import MAX_BLOCKS
from emu.memory.reduce import ATOMIC_TYPES

K, M = 1 << 10, 1 << 20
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
    """Why no call of the communicator can, if that is so."""
    if setting.soc not in ("910B", "910_93"):
        return f"it is not built for the {setting.soc}"
    return "" if setting.is_one_mesh and 1 < setting.ranks <= MAX_RANKS else "it is built for one mesh of 2 to 16 ranks"


def choose(setting: Setting, operation: str, nbytes: int, dtype: str, op: str | None) -> Choice | str:
    """``nbytes`` are those of the call's count. A string says why not."""
    if reason := unfit(setting):
        return reason
    if operation not in _BUILT:
        return f"{operation} has no kernel"
    if op is not None and (op == "prod" or dtype not in ATOMIC_TYPES):
        return f"no kernel does {op} of {dtype}"
    least = {"all_reduce": 16 * M * (setting.soc == "910B"), "broadcast": 16 * M}.get(operation, 0)
    if setting.buffer_bytes < (least := 8 * M if operation.startswith("all_to_all") else least):
        return f"HCCL_BUFFSIZE is below {least // M}"
    if not setting.only and nbytes > (most := _limit(setting, operation)):
        return f"the size is above the limit of {most} bytes"
    return _variant(setting, operation, nbytes)


def _limit(setting: Setting, operation: str) -> float:
    n, is_a2, fixed = setting.ranks, setting.soc == "910B", setting.deterministic
    unlimited = float("inf")
    if operation == "all_reduce":
        if is_a2:
            return 8 * M if fixed else unlimited
        return (512 * K if n <= 8 else 8 * M - 1) if fixed else n * (M + 1) - 1
    if operation == "reduce_scatter":
        return (8 * M - (not is_a2)) // n if fixed else 256 * M if is_a2 else M
    if operation == "all_gather":
        return 256 * M if is_a2 else 512 * K
    if operation == "all_to_all":
        return unlimited if is_a2 else 512 * K
    return 4096 * M if operation == "broadcast" else unlimited


def _variant(setting: Setting, operation: str, nbytes: int) -> Choice:
    n, is_a2 = setting.ranks, setting.soc == "910B"
    if setting.deterministic and "reduce" in operation:
        if not is_a2:
            return Choice("deterministic", n)
        total = nbytes * (n if operation == "reduce_scatter" else 1)
        size = "small" if total < M else "mid" if total <= 8 * M else "big"
        return Choice(f"deterministic {size}", n * (2 if size == "small" else 3))
    if "reduce" in operation:
        small, mid = (64 * K, 16 * M - 1) if operation == "all_reduce" else (190 * K, 2 * M if is_a2 else M)
        return Choice("small", n) if nbytes <= small else Choice("mid", n) if nbytes <= mid else Choice("big", 2 * n)
    if operation == "all_gather":
        return Choice("small", n) if nbytes <= 700 * K else Choice("big", n + 1)
    if operation == "broadcast":
        return Choice("small" if nbytes <= 190 * K else "big", n)
    if operation == "all_to_all_v":
        return Choice("v", 2 * n if is_a2 else 4 * n if 4 * n <= MAX_BLOCKS else 3 * n)
    return Choice("small", n) if operation == "all_to_all" and nbytes < 512 * K else Choice("vc", 2 * n)
