"""Each test's name says how it must end."""

import multiprocessing
import os
import signal
import threading

import pytest

import emu

KEEP_GOING = {"keep_going": True, "notify_timeout": float("inf")}


def lose_the_last_rank(number=signal.SIGKILL):
    dev, comm = emu.device(), emu.world()
    x = dev.zeros(4)
    if emu.rank() == emu.world_size() - 1:
        os.kill(os.getpid(), number)
    comm.all_reduce(x, x)
    with pytest.raises(emu.EmuError):
        dev.synchronize()


def deadlock():
    dev = emu.device()
    dev.default_stream.wait(dev.notify())
    dev.synchronize()


@pytest.mark.ranks(2, **KEEP_GOING)
def test_passed_survivor_gets_an_error():
    lose_the_last_rank()


@pytest.mark.ranks(3, **KEEP_GOING)
def test_passed_survivors_go_on_with_each_other():
    dev = emu.device()
    pair = emu.world().split([0, 1]) if emu.rank() < 2 else None
    lose_the_last_rank()
    x = dev.array([1.0], "f4")
    dev.default_stream.sleep(0.5 * emu.rank())  # so that the launcher sees rank 0 wait
    pair.all_reduce(x, x)
    dev.synchronize()
    assert x.numpy()[0] == 2


@pytest.mark.ranks(2, **KEEP_GOING)
def test_passed_proved_hang_is_handled():
    with pytest.raises(emu.EmuError, match="deadlock"):
        deadlock()
    emu.barrier()


@pytest.mark.ranks(2, **KEEP_GOING)
def test_passed_mismatch_is_handled():
    x = emu.device().zeros(4)
    emu.world().all_reduce(x, x, ["sum", "max"][emu.rank()])
    with pytest.raises(emu.EmuError):
        emu.device().synchronize()


@pytest.mark.ranks(2, **KEEP_GOING)
def test_failed_hang_is_not_handled():
    deadlock()


@pytest.mark.ranks(2, **KEEP_GOING)
def test_failed_peer_crashes():
    lose_the_last_rank(signal.SIGUSR1)


@pytest.mark.ranks(2, **KEEP_GOING)
def test_failed_nobody_survives():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.ranks(2, **KEEP_GOING)
def test_failed_wrong_recovery():
    lose_the_last_rank()
    raise AssertionError("the recovery is wrong")


@pytest.mark.ranks(2, expect="rank-failed", **KEEP_GOING)
def test_failed_wrong_recovery_beside_the_expected_failure():
    lose_the_last_rank()
    raise AssertionError("the recovery is wrong")


@pytest.mark.ranks(2, expect="rank-failed", culprit=1, match="SIGKILL")
def test_passed_narrowed():
    lose_the_last_rank()


@pytest.mark.ranks(2, expect="rank-failed", culprit=0)
def test_failed_another_culprit():
    lose_the_last_rank()


@pytest.mark.ranks(1, expect="deadlock", match="event")
def test_failed_another_text():
    deadlock()


@pytest.mark.ranks(2, expect="rank-failed")
def test_failed_typo():
    lose_the_lsat_rank()  # noqa: F821


@pytest.mark.ranks(1, expect="rank-failed", match="ValueError: no input")
def test_passed_named_exception():
    raise ValueError("no input")


@pytest.mark.ranks(1, expect="rank-failed", match="no input")
def test_failed_typo_beside_the_text():
    raise ValueEror("no input")  # noqa: F821


@pytest.mark.ranks(2, **KEEP_GOING)
def test_skipped_by_the_survivor():
    lose_the_last_rank()
    pytest.skip()


@pytest.mark.ranks(2, check=True, **KEEP_GOING)
def test_passed_under_check():
    lose_the_last_rank()


@pytest.mark.ranks(1, **KEEP_GOING)
def test_failed_hang_ends_a_thread():
    threading.Thread(target=deadlock).start()


@pytest.mark.ranks(2, expect="rank-failed", culprit=1, **KEEP_GOING)
def test_failed_survivor_does_not_handle_its_error():
    lose_the_last_rank()
    emu.barrier()


@pytest.mark.ranks(3, **KEEP_GOING)
def test_passed_wait_behind_one_for_the_dead_rank():
    dev, world = emu.device(), emu.world()
    x, pair = dev.array([1.0], "f4"), world.split([0, 1]) if emu.rank() < 2 else None
    emu.barrier()
    if emu.rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if emu.rank() == 1:
        world.recv(dev.zeros(1), 2)
        with pytest.raises(emu.EmuError):
            dev.synchronize()
    pair.all_reduce(x, x)
    dev.synchronize()
    assert x.numpy()[0] == 2


@pytest.mark.ranks(1)
def test_passed_daemon_child_is_left():
    multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True).start()


@pytest.mark.ranks(1)
def test_skipped_with_a_child():
    multiprocessing.get_context("fork").Process(target=signal.pause).start()
    pytest.skip()
