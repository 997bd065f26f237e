"""A user's suite: a test for each way to fail, and one that passes."""

import ctypes
import os
import time

import pytest

import emu


@pytest.mark.ranks(3)
def test_assert():
    print(f"hello from {emu.rank()}")
    emu.barrier()
    values = [1, emu.rank()]
    assert values != [1, 2]
    emu.barrier()


@pytest.mark.ranks(2)
def test_segfault():
    if emu.rank():
        ctypes.string_at(0)
    emu.barrier()


@pytest.mark.ranks(2)
def test_deadlock():
    dev = emu.device()
    dev.stream().wait(dev.notify("never"))


@pytest.mark.ranks(2, timeout=2)
def test_timeout():
    time.sleep(1000 * emu.rank())
    emu.barrier()


@pytest.mark.ranks(2)
def test_task_error():
    emu.device().stream().launch(lambda: 1 / emu.rank())


@pytest.mark.ranks(1)
def test_leaves_early():
    os._exit(0)


@pytest.mark.ranks([2, 5])
def test_passes():
    assert len(set(emu.exchange(os.getpid()))) == emu.world_size() in (2, 5)
