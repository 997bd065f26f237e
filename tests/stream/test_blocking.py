"""ASCEND_LAUNCH_BLOCKING=1."""

import pytest
from support import EMURUN, run

import emu


@pytest.fixture
def blocking(monkeypatch):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")


def test_a_call_returns_when_its_task_has_run_and_raises_its_error(blocking, emu_device):
    stream, done = emu_device.stream(), []
    stream.sleep(0.05)
    stream.launch(lambda: done.append(1))
    assert done
    with pytest.raises(emu.EmuError, match="ZeroDivisionError"):
        stream.launch(lambda: 1 / 0)
    stream.synchronize()


def test_a_wait_that_comes_before_its_record_is_no_deadlock(blocking, emu_device):
    first, second, notify, order = emu_device.stream(), emu_device.stream(), emu_device.notify(), []
    for turn in range(3):
        first.wait(notify)
        order.append(turn)
        second.record(notify)
        first.synchronize()
    assert order == [0, 1, 2]


@pytest.mark.ranks(2)
def test_a_collective_has_its_result_when_it_returns(blocking):
    x = emu.device().array([1], "i4")
    emu.world().all_reduce(x, x)
    assert emu.device().default_stream.query() and x.numpy()[0] == 2


@pytest.mark.ranks(1, expect="deadlock")
def test_a_real_deadlock_is_still_proved(blocking):
    emu.device().default_stream.wait(emu.device().notify())


def test_check_still_finds_the_race_that_blocking_hides(blocking, program):
    path = program(
        "dev = emu.device(); x, y = dev.zeros(1), dev.zeros(1); dev.stream().copy(x, y); dev.stream().copy(y, x)"
    )
    assert "race" in run(EMURUN, "--check", path).stderr
