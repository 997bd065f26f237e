"""A user's suite: a missing wait that only a seed exposes."""

import pytest

import emu


@pytest.mark.ranks(1)
def test_racy():
    dev = emu.device()
    s, x = dev.stream(), dev.zeros(1)
    s.launch(lambda out: out.fill(1), writes=[x])
    emu.device().stream().synchronize()
    assert x.numpy()[0] == 1


def test_alone(emu_device):
    pass
