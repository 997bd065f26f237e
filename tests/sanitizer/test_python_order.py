"""The order that Python's threads give each other, and that the wrapped classes still behave as Python's own."""

import _thread
import copy
import json
import queue
import re
import threading
import weakref

import pytest
from support import EMURUN, ROOT, run

import emu
from emu.runtime import api

PROGRAMS = ROOT / "tests/sanitizer/programs"


def test_each_handoff_orders_what_came_before_it_and_nothing_after(tmp_path):
    report = tmp_path / "report.json"
    done = run(EMURUN, "--check", "--report", report, PROGRAMS / "handoffs.py", "bug")
    (race,) = json.loads(report.read_text())["findings"]
    raced_on = {re.search(r"buffer '(\w+)'", site["what"])[1] for site in race["sites"]}
    assert (race["kind"], raced_on) == ("race", set(done.stdout.split())), done.stderr
    assert len(raced_on) > 30


@pytest.mark.parametrize("program", ["handoffs.py", "late_import.py"])
def test_correct_handoffs_pass_in_a_rank_that_is_no_fork(program):
    done = run(EMURUN, "--check", "python", "-u", PROGRAMS / program)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.ranks(1, check=True)
def test_the_wrapped_classes_behave_as_pythons_own():
    lock, rlock = threading.Lock(), threading.RLock()
    assert isinstance(lock, _thread.LockType) and weakref.ref(lock)() is lock
    assert lock.acquire() and lock.locked() and not lock.acquire(timeout=0.001) and repr(lock).startswith("<locked")
    lock.release()
    with pytest.raises(RuntimeError):
        lock.release()
    with pytest.raises(TypeError, match="pickle"):
        copy.deepcopy(lock)
    with rlock, rlock:
        assert not threading.Condition(rlock).wait(0.001)

    for items in (queue.SimpleQueue(), queue.Queue(1)):
        item = threading.Event()
        reference = weakref.ref(item)
        items.put(item=item)
        assert items.qsize() == 1 and items.get_nowait() is item
        del item
        assert reference() is None
        with pytest.raises(queue.Empty):
            items.get(timeout=0.001)


@pytest.mark.ranks(1, check=True)
def test_a_lock_that_orders_nothing_new_adds_no_records():
    emu.device().zeros(1)
    thread, lock = api.current().rank_context.sync_trace.thread, threading.Lock()
    records_so_far = thread.version
    for _ in range(100):
        with lock:
            pass
    assert thread.version == records_so_far + 1  # the first release
