import functools

import ml_dtypes
import numpy as np
import pytest

import emu
from emu.collective.halves import HalfSum

TYPES = [np.dtype("f2"), np.dtype(ml_dtypes.bfloat16)]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_finite_value_with_many_partners_gives_numpys_bits(dtype):
    values, rng = np.arange(1 << 16, dtype="u2").view(dtype), np.random.default_rng(0)
    with np.errstate(invalid="ignore"):
        values = values[np.abs(values.astype("f8")) < (2e4 if dtype == "f2" else 9e37)]
    result, add = np.empty_like(values), HalfSum(dtype)
    partners = [-values, values, *(np.roll(values, by) for by in (1, 3, 127, 1024, 5000, 11264))]
    for partner in partners + [rng.permutation(values) for _ in range(20)]:
        for sources in ([values, partner], [values, partner, rng.permutation(values)]):
            assert add(sources, result) and result.tobytes() == functools.reduce(np.add, sources).tobytes()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_overflow_and_nan_too_in_place(dtype):
    data = np.random.default_rng(0).standard_normal((4, 300_000)).astype(dtype)
    largest = ml_dtypes.finfo(dtype).max
    data[:, 40_000], data[1, 70_000], data[2, 299_000] = [largest, largest, -largest, 0], np.nan, np.inf
    x = emu.device().array(data[emu.rank()])
    emu.world().all_reduce(x, x)
    emu.device().synchronize()
    with np.errstate(all="ignore"):
        assert x.numpy().tobytes() == functools.reduce(np.add, data).tobytes()
