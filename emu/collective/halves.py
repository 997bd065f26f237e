"""Sums of float16 and bfloat16, bit for bit as NumPy's, but from whole-array operations that NumPy has SIMD code for.

NumPy widens each pair to float32, adds, and rounds back, one element at a time. Here a value's bits are shifted to
where a float32 has them, and stay there for the whole sum. For float16 that scales every value by 2**-112, which
changes no rounding, and makes its subnormals float32's. Rounding to nearest even is then integer arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from emu.memory.reduce import Array

BLOCK = 1 << 16  # elements
_MAGNITUDE = np.uint16(0x7FFF)
_SMALLEST = np.ones(1, "u4").view("f4")


def pays(dtype: np.dtype[np.generic], count: int, sources: int) -> bool:
    """The extra calls cost more than they save on short arrays; and ml_dtypes' own bfloat16 is not as slow."""
    if dtype == np.float16:
        return count >= BLOCK // 4
    return dtype.name == "bfloat16" and count >= BLOCK and sources >= 4


class HalfSum:
    """Sums up to ``BLOCK`` elements at a time. It has scratch memory, so only one thread at a time may call it."""

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self._dtype = dtype
        self._shift = 13 if dtype == np.float16 else 16
        self._largest = 65000.0 if dtype == np.float16 else 3e38  # so that no sum reaches infinity
        self._scratch = np.empty((2, BLOCK), "i4")

    def __call__(self, sources: Sequence[Array], result: Array) -> bool:
        """False, with nothing written, if a value is not finite or the sum might not be."""
        total, addend = self._scratch[:, : result.size]
        narrow = addend.view("u2")[: result.size]
        peaks = np.array([np.bitwise_and(each.view("u2"), _MAGNITUDE, out=narrow).max() for each in sources])
        bound = peaks.view(self._dtype).astype("f8").sum() * (1 + 2.0 ** (self._shift - 23)) ** len(sources)
        if not (bound < self._largest and (_SMALLEST + _SMALLEST).view("u4")[0]):  # -ffast-math flushes subnormals
            return False
        shift = self._shift
        float_total = total.view("f4")
        float_addend = addend.view("f4")
        self._widen(sources[0], total)
        for source in sources[1:]:
            self._widen(source, addend)
            float_total += float_addend
            np.right_shift(total, shift, out=addend)
            addend &= 1
            total += addend
            total += (1 << shift - 1) - 1
            total &= -1 << shift
        if shift < 16:  # the sign is apart from the rest
            np.right_shift(total, 16, out=addend)
            addend &= 0x8000
            total &= 0x7FFFFFFF
        total >>= shift
        if shift < 16:
            total |= addend
        np.copyto(result.view("i2"), total, casting="unsafe")
        return True

    def _widen(self, source: Array, wide: Array) -> None:
        wide[...] = source.view("i2")
        wide <<= self._shift
        if self._shift < 16:
            wide &= ~0x70000000  # the copies of the sign that have landed in the exponent
