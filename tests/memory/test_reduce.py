import math
import operator

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support import refused

import emu

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
# On Python numbers, as (src, dst): an oracle that shares nothing with NumPy's loops.
OPS = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": lambda a, b: a if a > b else b,
    "min": lambda a, b: a if a < b else b,
}


def reduced(dst, src, op, dtype):
    dev = emu.device()
    out = dev.array(dst, dtype)
    dev.default_stream.reduce(out, dev.array(src, dtype), op)
    dev.synchronize()
    return out.numpy()


@pytest.mark.ranks(1)
def test_integers_wrap():
    @given(st.sampled_from(INTEGERS), st.sampled_from(list(OPS)), st.data())
    def check(dtype, op, data):
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        pairs = [(high, high), (low, high), *data.draw(st.lists(st.tuples(*[st.integers(low, high)] * 2)))]
        dst, src = np.array(pairs, dtype).T
        assert reduced(dst, src, op, dtype).tolist() == [
            (OPS[op](b, a) - low) % (high - low + 1) + low for a, b in pairs
        ]

    check()


@pytest.mark.ranks(1)
def test_floats_round_once_and_max_and_min_keep_dst_on_a_tie_or_nan():
    values = [0.0, -0.0, 1.5, 2.75, -1.0, -2.0, 0.1, 3e-5, 257.0, 60000.0, math.inf, -math.inf, math.nan]
    for dtype in ("f2", "bfloat16", "f4", "f8"):
        column = emu.device().array(values, dtype).numpy()
        dst, src = np.repeat(column, len(values)), np.tile(column, len(values))
        for op, oracle in OPS.items():
            with np.errstate(over="ignore"):
                expected = np.array([oracle(float(b), float(a)) for a, b in zip(dst, src, strict=True)]).astype(
                    column.dtype
                )
            assert [repr(float(x)) for x in reduced(dst, src, op, dtype)] == [repr(float(x)) for x in expected]


@pytest.mark.ranks(1)
def test_bools():
    results = {op: reduced([0, 0, 1, 1], [0, 1, 0, 1], op, bool).view("u1").tolist() for op in OPS}
    assert results == {"sum": [0, 1, 1, 1], "max": [0, 1, 1, 1], "prod": [0, 0, 0, 1], "min": [0, 0, 0, 1]}


@pytest.mark.ranks(1)
def test_other_types_and_ops_are_refused():
    for dtype in ("c8", "c16", "float8_e4m3fn"):
        with refused(207000, "cannot be reduced"):
            reduced([1], [1], "sum", dtype)
    with refused(107000, "not 'mean'"):
        reduced([1], [1], "mean", "f4")


@pytest.mark.ranks(4)
def test_reductions_from_several_ranks_into_one_range_lose_no_update():
    dev = emu.device()
    total, ones = dev.zeros(300_000, "i4"), dev.array(np.ones(300_000, "i4"))
    key = emu.exchange(total.export())[0]
    target = dev.open_memory(key) if emu.rank() else total
    for s in (dev.stream(), dev.stream()):
        for _ in range(100):
            s.reduce(target, ones)
    dev.synchronize()
    emu.barrier()
    assert (target.numpy() == 800).all()
    emu.barrier()
