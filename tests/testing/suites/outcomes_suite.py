"""A user's suite: skips, xfails and expect=. Each test's name says how it must end."""

import os
import threading
import unittest

import pytest

import emu


def hang():
    dev = emu.device()
    dev.stream().wait(dev.notify())


pytestmark = pytest.mark.ranks(2)


@pytest.mark.skip
def test_skipped_by_mark():
    pytest.fail("it ran")


def test_skipped_on_one_rank():
    if emu.rank():
        pytest.skip("not today")
    emu.barrier()


@pytest.mark.xfail(strict=True, raises=KeyError)
def test_xfailed_on_one_rank():
    {0: 0}[emu.rank()]
    emu.barrier()


@pytest.mark.xfail(raises=KeyError)
def test_failed_otherwise():
    raise ZeroDivisionError


@pytest.mark.xfail(strict=True)
def test_failed_by_passing():
    pass


@pytest.mark.xfail
def test_xfailed_by_hanging():
    hang()


@pytest.mark.ranks(2, expect="deadlock")
def test_passed_as_expected():
    hang()


@pytest.mark.ranks(2, expect="deadlock")
def test_failed_without_the_finding():
    pass


@pytest.mark.ranks(2, expect="deadlock")
def test_failed_with_another():
    assert emu.rank()


@pytest.mark.ranks(2, expect="hang")
def test_failed_for_a_bad_kind():
    pass


@pytest.mark.ranks(0)
def test_failed_for_a_bad_size():
    pass


@pytest.mark.ranks(2, time=1)
def test_failed_for_a_bad_option():
    pass


@pytest.mark.ranks(2, faults=["kill:nth=9"])
def test_failed_as_its_fault_never_fired():
    pass


def test_failed_by_a_crash_beside_a_skip():
    os.abort() if emu.rank() else pytest.skip()


def test_failed_in_a_late_thread():
    threading.Timer(0.2, os.abort).start()


def test_failed_by_passing_a_late_mark(request):
    request.applymarker(pytest.mark.xfail(strict=True))


@pytest.fixture
def bad_teardown():
    yield
    emu.device().stream().launch(lambda: 1 / 0)


def test_failed_in_a_task_of_the_teardown(bad_teardown):
    pass


@pytest.mark.ranks(1, expect="lost-signal", notify_mode="stub")
def test_failed_with_more_than_expected():
    s, n = emu.device().stream(), emu.device().notify()
    s.record(n)
    s.record(n)


class TestSub(unittest.TestCase):
    def test_failed_in_a_subtest(self):
        with self.subTest():
            self.assertEqual(emu.rank(), 0)
