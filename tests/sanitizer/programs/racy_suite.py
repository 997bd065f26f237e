"""Tests for a pytest of their own to run. All have one race, which only a check notices."""

import pytest

import emu


def race():
    x = emu.device().zeros(1)
    emu.device().stream().copy(x, x)
    x.write([1])


@pytest.mark.ranks(1)
def test_ranks():
    race()


def test_alone(emu_device):
    race()


@pytest.mark.ranks(1, check=True, expect="race")
def test_expected():
    race()
