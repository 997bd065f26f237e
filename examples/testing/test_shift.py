"""A suite to copy. Run it with: pytest examples/testing --emu-seeds 2"""

import numpy as np
import pytest
from shift import shift_right

import emu


@pytest.mark.ranks([2, 3, 8])
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_each_rank_gets_its_left_neighbours_values(dtype):
    left = (emu.rank() - 1) % emu.world_size()
    assert shift_right(np.full(4, emu.rank(), dtype)).tolist() == [left] * 4


@pytest.mark.ranks(3, faults=["drop:rank=1,name=arrived"], expect="deadlock")
def test_a_lost_record_hangs():
    shift_right(np.zeros(4))


@pytest.mark.ranks(2)
def test_a_failed_copy_is_not_swallowed():
    emu.inject("fail:type=memcpy")
    with pytest.raises(emu.EmuError, match="injected"):
        shift_right(np.zeros(4))


def test_one_rank_shifts_to_itself(emu_device):
    assert shift_right(np.arange(3)).tolist() == [0, 1, 2]


def test_without_the_marker():
    results = emu.run(lambda: shift_right(np.array([emu.rank()]))[0], ranks=3)
    assert results == [2, 0, 1]
