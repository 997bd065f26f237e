import contextlib
import os

import numpy as np
import pytest
from support import names_of, refused

import emu


@pytest.mark.ranks(5)
def test_every_round_gives_every_ranks_value_in_order():
    for step in range(200):
        assert emu.exchange((step, emu.rank())) == [(step, rank) for rank in range(5)]
        if step % 3 == 0:
            emu.barrier()
    parts = emu.exchange(np.full(emu.rank() * 100_000, emu.rank()))
    assert [part.sum() for part in parts] == [rank * rank * 100_000 for rank in range(5)]
    assert len([name for name in names_of(os.environ["EMU_JOB"]) if "exchange" in name]) <= 2


@pytest.mark.ranks(2)
def test_a_call_that_timed_out_can_be_made_again():
    dev = emu.device()
    go = dev.notify()
    key = emu.exchange(go.export())[1]
    if emu.rank() == 0:
        with refused(107019, r"waiting for rank 1 to call emu.exchange\(\)"):
            emu.exchange("first try", timeout=0.05)
        dev.default_stream.record(dev.open_notify(key))
    else:
        dev.default_stream.wait(go)
    dev.synchronize()
    emu.barrier()
    assert emu.exchange(emu.rank()) == [0, 1]


@pytest.mark.ranks(2)
def test_a_barrier_does_not_pair_with_an_exchange():
    with refused(107000, f"rank {emu.rank()} called .* where rank {1 - emu.rank()} called"):
        emu.exchange(1) if emu.rank() else emu.barrier()


@pytest.mark.ranks(1)
def test_a_handle_cannot_be_exchanged_in_place_of_its_key():
    with refused(107000, r"Buffer cannot be pickled.*export\(\)"):
        emu.exchange(emu.device().zeros(1))
    assert emu.exchange(None) == [None]


@pytest.mark.ranks(2)
def test_a_timeout_that_races_the_last_arrival_keeps_the_ranks_in_step():
    for step in range(1500):
        while True:
            with contextlib.suppress(emu.EmuError):
                values = emu.exchange(step, timeout=0 if emu.rank() else None)
                break
        assert values == [step, step]
