"""A user's suite whose tests and fixtures have threads. Each test's name says how it must end."""

import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import emu

pytestmark = pytest.mark.ranks(2, timeout=60)
MODULE_POOL = ThreadPoolExecutor(2)


class Poller:
    """A service that starts its thread at first use. The thread never sleeps for good."""

    def __init__(self):
        self._stopping = threading.Event()
        self._thread = None

    def use(self):
        self._thread = threading.Thread(target=self._poll)
        self._thread.start()

    def _poll(self):
        while not self._stopping.wait(0.01):
            pass

    def stop(self):
        self._stopping.set()
        self._thread.join()


MODULE_POLLER = Poller()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture(scope="session")
def pool_never_shut_down():
    return ThreadPoolExecutor(1)


@pytest.fixture
def poller(request):
    service = Poller()
    request.addfinalizer(service.stop)
    return service


@pytest.fixture
def stops_module_poller():
    yield
    MODULE_POLLER.stop()


@pytest.fixture
def inbox():
    messages = queue.SimpleQueue()
    yield messages
    messages.put("stop")


@pytest.fixture
def expects_a_result():
    results = []
    yield results
    assert results == ["late"]


def append_late(results):
    time.sleep(0.1)
    results.append("late")


def test_passed_with_pools(pool, pool_never_shut_down):
    assert [each.submit(int).result() for each in (pool, pool_never_shut_down, MODULE_POOL)] == [0, 0, 0]


def test_passed_with_services_that_start_lazily(poller, stops_module_poller):
    poller.use()
    MODULE_POLLER.use()


def test_passed_with_a_thread_that_only_the_teardown_wakes(inbox):
    threading.Thread(target=inbox.get).start()


def test_passed_since_its_thread_ends_before_the_teardown(expects_a_result, pool):
    pool.submit(int)
    threading.Thread(target=append_late, args=[expects_a_result]).start()


def test_passed_since_its_work_in_a_pool_ends_before_the_teardown(expects_a_result):
    MODULE_POOL.submit(append_late, expects_a_result)


def test_failed_in_a_thread_after_the_teardown(inbox):
    def fail_late():
        inbox.get()
        time.sleep(0.1)
        os._exit(7)

    threading.Thread(target=fail_late).start()


@pytest.mark.ranks(1, expect="deadlock")
def test_passed_since_a_deadlock_in_its_thread_is_proved():
    def hang():
        stream = emu.device().stream()
        stream.wait(emu.device().notify(), timeout=1000)
        stream.synchronize()

    threading.Thread(target=hang).start()


@pytest.mark.ranks(1, check=True)
def test_passed_since_the_teardown_is_ordered_after_its_thread(request):
    buffer = emu.device().zeros(1)
    request.addfinalizer(buffer.numpy)

    def write():
        time.sleep(0.05)
        stream = emu.device().stream()
        stream.launch(lambda out: out.fill(1), writes=[buffer])
        stream.synchronize()

    threading.Thread(target=write).start()
