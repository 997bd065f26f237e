"""A user's suite: the emu_device fixture."""

import threading

import pytest

import emu


@pytest.mark.parametrize("turn", range(3))
def test_fresh(emu_device, turn):
    assert emu.device() is emu_device and (emu.rank(), emu.world_size()) == (0, 1)
    s, notifies = emu_device.stream(), [emu_device.notify() for _ in range(1000)]
    assert (s.id, notifies[0].id, len([t for t in threading.enumerate() if t.name == "stream 0"])) == (0, 0, 1)
    s.wait(notifies[0], timeout=1000)
    with pytest.raises(emu.EmuError, match="deadlock"):
        s.synchronize()


def test_error_left_behind(emu_device):
    emu_device.stream().launch(lambda: 1 / 0)
