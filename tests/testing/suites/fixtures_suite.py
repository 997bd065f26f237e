"""A user's suite: fixtures, classes and unittest on several ranks."""

import logging
import os
import unittest
import warnings

import pytest

import emu


@pytest.fixture
def marked():
    yield emu.rank()
    with open("torn_down", "a") as file:
        file.write("x")


@pytest.mark.ranks(3)
class TestInAClass:
    def setup_method(self):
        self.pid = os.getpid()

    @pytest.mark.parametrize("scale", [lambda x: x, lambda x: 2 * x])
    def test_it(self, scale, lock, marked, tmp_path, tmp_path_factory, capsys, emu_device, record_property):
        assert (self.pid, marked, emu_device.id) == (os.getpid(), emu.rank(), emu.rank())
        (tmp_path / str(marked)).touch(exist_ok=False)
        assert len(set(emu.exchange(tmp_path_factory.mktemp("own")))) == 3
        assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]
        print(scale(1))
        assert capsys.readouterr().out in ("1\n", "2\n")
        warnings.warn("careful", DeprecationWarning, stacklevel=1)


@pytest.mark.ranks([1, 2])
class Old(unittest.TestCase):
    def setUp(self):
        self.rank = emu.rank()

    def test_fails_with_two(self):
        logging.warning("logged on %d", self.rank)
        self.assertEqual(self.rank, 0)


@pytest.mark.ranks(2, expect="deadlock")
def test_torn_down_after_a_hang(marked):
    dev = emu.device()
    dev.stream().wait(dev.notify())
