"""Element-wise reduction, ``dst = op(src, dst)``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emu.errors import AclCode, EmuError

Array = NDArray[Any]
Combine = Callable[[Array, Array], object]

REDUCIBLE = (
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
)
ATOMIC_TYPES = ("int8", "int16", "int32", "float16", "float32", "bfloat16")  # what hardware reduces during a copy


def _select(better: np.ufunc, exact: np.ufunc) -> Combine:
    def combine(dst: Array, src: Array) -> None:
        if dst.dtype.kind in "biu":
            exact(dst, src, out=dst)
        else:  # as in the stub, dst stays on a tie (0.0 against -0.0) and when either side is NaN
            np.copyto(dst, src, where=better(src, dst))

    return combine


_OPS: dict[str, Combine] = {
    "sum": lambda dst, src: np.add(dst, src, out=dst),
    "prod": lambda dst, src: np.multiply(dst, src, out=dst),
    "max": _select(np.greater, np.maximum),
    "min": _select(np.less, np.minimum),
}


def combiner(op: str, dtype: np.dtype[Any]) -> Combine:
    """The function that reduces ``src`` into ``dst``. Integers wrap; on bools, sum is "or" and prod is "and"."""
    combine = _OPS.get(op.lower()) if isinstance(op, str) else None
    if combine is None:
        raise EmuError(f"op must be 'sum', 'prod', 'max' or 'min', not {op!r:.60}")
    if dtype.name not in REDUCIBLE:
        supported = ", ".join(REDUCIBLE)
        raise EmuError(f"{dtype} cannot be reduced; these can: {supported}", AclCode.RT_FEATURE_NOT_SUPPORT)
    return combine
