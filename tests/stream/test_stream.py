import os
import sys
import threading

import numpy as np
import pytest
from support import count_descriptors, hold, is_blocked, names_of, refused, until

import emu
from emu.evidence.task_log import TaskLogCopy


def fail():
    raise ValueError("boom")


@pytest.mark.ranks(1)
def test_tasks_run_later_in_order_on_the_streams_thread():
    dev = emu.device()
    s, x, calls = dev.stream(), dev.zeros(1), []
    release = hold(s)
    s.copy(x, dev.array([1], "f4"))
    for index in range(100):
        s.callback(lambda index=index: calls.append((index, threading.get_ident(), emu.device())))
    with refused(507046, "timed out after 0.01 s waiting for stream 0 to finish 102 more tasks"):
        s.synchronize(timeout=0.01)
    assert not (calls or x.numpy()[0] or s.query())
    release()
    s.synchronize()
    assert calls == [(index, calls[0][1], dev) for index in range(100)] and calls[0][1] != threading.get_ident()
    assert x.numpy()[0] == 1 and s.query()


@pytest.mark.ranks(1)
def test_all_ten_task_types_run_with_process_wide_ids():
    far = emu.device(1).event()
    first = emu.device(1).stream()
    first.sleep(0)
    dev = emu.device(0)
    s, x, event, n, pair = dev.stream(), dev.array([1, 0, 0]), dev.event(), dev.notify(), dev.queue_pair()
    s.copy(x[1:2], x[:1])
    s.record(event)
    s.record(far)
    s.wait(event)
    s.reduce(x[1:2], x[:1])
    s.sleep(0.001)
    s.record(n)
    s.wait(n)
    s.rdma_send(pair.post_write(x[2:], x[1:2]))
    s.callback(lambda: x[:1].write([9]))
    s.synchronize()
    assert x.numpy().tolist() == [9, 2, 2]
    assert (first.id, s.id) == (0, 1)
    log = TaskLogCopy.read(s.executor.uid).entries()
    assert [(entry.type, entry.task_id, entry.code) for entry in log] == [(kind, kind + 1, 0) for kind in range(10)]


@pytest.mark.ranks(1)
def test_a_kernel_gets_reads_then_writes_and_cannot_write_its_reads():
    dev = emu.device()
    s, a, b, out = dev.stream(), dev.array([5, 7]), dev.array([1, 2]), dev.zeros(2, "i8")
    s.launch(np.subtract, reads=[a, b], writes=[out])
    s.launch(lambda values: np.copyto(values, 0), reads=[a])
    with refused(507015, "read-only"):
        s.synchronize()
    assert (out.numpy().tolist(), a.numpy().tolist()) == ([4, 5], [5, 7])
    with refused(107000, "reads= takes a list"):
        s.launch(print, reads=a)


@pytest.mark.ranks(1)
def test_the_first_error_reaches_the_next_synchronize_once():
    s, ran = emu.device().stream("work"), []
    s.launch(fail)
    s.callback(sys.exit)
    s.callback(lambda: ran.append(1))
    with refused(507015, r"kernel from test_stream.py:\d+ failed on rank 0, stream 0 'work': .*boom") as caught:
        s.synchronize()
    assert isinstance(caught.value.__cause__, ValueError) and ran == [1]
    s.synchronize()


@pytest.mark.ranks(1)
def test_stop_on_failure_halts_the_stream():
    s, ran = emu.device().stream(stop_on_failure=True), []
    release = hold(s)
    s.launch(fail)
    s.callback(lambda: ran.append(1))
    release()
    for call in (s.synchronize, s.synchronize, lambda: s.sleep(0)):
        with refused(507015, "boom"):
            call()
    assert not ran


@pytest.mark.ranks(1)
def test_a_disabled_stream_skips_tasks_as_it_reaches_them():
    dev = emu.device()
    s, x, one, n, event, ran = dev.stream(), dev.zeros(1), dev.array([1], "f4"), dev.notify(), dev.event(), []
    release = hold(s)
    s.copy(x, one)
    s.reduce(x, one)
    s.rdma_send(dev.queue_pair().post_write(x, one))
    s.wait(n)
    s.record(event)
    s.callback(lambda: ran.append(1))
    s.enabled = False
    release()
    s.synchronize()
    assert x.numpy()[0] == 0 and event.query() and ran == [1]
    s.enabled = True
    s.copy(x, one)
    s.synchronize()
    assert x.numpy()[0] == 1


@pytest.mark.ranks(1)
def test_a_non_blocking_callback_runs_without_holding_the_stream():
    dev = emu.device()
    s, gate, order = dev.stream(), threading.Event(), []
    s.callback(lambda: order.append("before"))
    s.callback(lambda: (gate.wait(), order.append("callback")), blocking=False)
    s.callback(fail, blocking=False)
    s.callback(lambda: order.append("after"))
    s.synchronize()
    gate.set()
    with refused(507000, "boom"):
        dev.synchronize()
    assert order == ["before", "after", "callback"]


@pytest.mark.ranks(1)
def test_a_full_queue_blocks_the_enqueuer():
    s, count = emu.device().stream(), [0]
    release = hold(s)

    def enqueue():
        emu.device()
        for _ in range(5000):
            s.sleep(0)
            count[0] += 1

    thread = threading.Thread(target=enqueue)
    thread.start()
    until(lambda: s.executor.sleepers)
    assert count[0] == 2047
    release()
    thread.join()
    s.synchronize()
    assert count[0] == 5000


@pytest.mark.ranks(1)
def test_threads_share_a_stream():
    dev = emu.device()
    s, total, one = dev.stream(), dev.zeros(1, "i4"), dev.array([1], "i4")

    def work():
        emu.device()
        for _ in range(300):
            s.reduce(total, one)
            s.synchronize()

    threads = [threading.Thread(target=work) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.numpy()[0] == 1800


@pytest.mark.ranks(1)
def test_destroy_finishes_the_work_and_force_drops_it():
    dev = emu.device()
    gentle, forced, ran = dev.stream(), dev.stream(), []
    gentle.sleep(0.02)
    gentle.callback(lambda: ran.append("gentle"))
    forced.wait(dev.notify())
    forced.callback(lambda: ran.append("forced"))
    until(lambda: is_blocked(forced))
    gentle.destroy()
    forced.destroy(force=True)
    assert ran == ["gentle"]
    for call in (gentle.synchronize, gentle.destroy, lambda: forced.sleep(0)):
        with refused(107017, "was destroyed"):
            call()
    with refused(107000, "default stream"):
        dev.default_stream.destroy()


@pytest.mark.ranks(1)
def test_a_stream_stuck_in_a_kernel_cannot_be_stopped_and_says_so():
    s, entered, gate = emu.device().stream(), threading.Event(), threading.Event()
    s.launch(lambda: (entered.set(), gate.wait()))
    entered.wait()
    with refused(507000, "did not stop"):
        s.destroy(force=True)
    gate.set()


@pytest.mark.ranks(1)
def test_a_task_cannot_wait_for_its_own_stream():
    s = emu.device().stream()
    s.callback(s.synchronize)
    with refused(107000, "its own stream"):
        s.synchronize()


@pytest.mark.ranks(1)
def test_streams_give_everything_back():
    def cycle():
        s = emu.device().stream()
        s.callback(list, blocking=False)
        s.sleep(0.001)
        s.destroy()
        return threading.active_count(), count_descriptors()

    assert len({cycle() for _ in range(100)}) == 1
    assert len(names_of(os.environ["EMU_JOB"])) < 16  # and not some for each cycle
