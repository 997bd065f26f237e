"""The element types that a buffer can hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from emu.errors import EmuError

_ALIASES = {"bf16": "bfloat16", "fp16": "f2", "fp32": "f4", "fp64": "f8"}


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """A NumPy or ml_dtypes number type, in this machine's byte order."""
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc" and dtype.isnative:
        return dtype
    try:
        if dtype is None:
            raise TypeError
        found = _named(_ALIASES.get(dtype, dtype)) if isinstance(dtype, str) else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise EmuError(f"{dtype!r:.60} is not a dtype; try 'f4', 'int32' or 'bfloat16'") from None
    if found.kind not in "biufc" and found.type.__module__ != "ml_dtypes":
        raise EmuError(f"device memory holds numbers and bools, not {found}")
    return found if found.isnative else found.newbyteorder("=")


def _named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # noqa: F401 (registers its names; loading it can take a second, so only when needed)

        return np.dtype(name)
