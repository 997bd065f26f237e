"""Faults that a run gets away with by luck, each beside its clean twin.

The faulty programs make their luck with ``until``, whose polling the check cannot see.
"""

import _thread
import queue
import threading

import pytest
from support import until

import emu


def twins(kind, match):
    """Runs a test under --check with ``bug`` true, when it must have that finding, and false, when it must have none."""
    faulty = pytest.param(True, id="faulty", marks=pytest.mark.ranks(1, check=True, expect=kind, match=match))
    return pytest.mark.parametrize(
        "bug", [faulty, pytest.param(False, id="clean", marks=pytest.mark.ranks(1, check=True))]
    )


def in_a_thread(function):
    """Run it to its end, in a way that orders nothing."""
    ended = []
    threading.Thread(target=lambda: (emu.device(), function(), ended.append(True))).start()
    until(lambda: ended)


def hold(stream):
    """Keep the stream busy until the returned function is called."""
    gate = _thread.allocate_lock()
    gate.acquire()
    stream.callback(gate.acquire)
    return gate.release


@twins("race", "writes bytes .* of buffer 'block'")
def test_a_queue_hands_on_only_what_its_producer_has_waited_for(bug):
    dev = emu.device()
    stream, block, todo = dev.stream(), dev.zeros(4, name="block"), queue.Queue()
    saver = threading.Thread(target=lambda: todo.get().numpy())
    saver.start()
    stream.launch(lambda out: out.fill(1), writes=[block])
    if not bug:
        stream.synchronize()
    todo.put(block)
    saver.join()


@twins("race", "buffer 'x'")
def test_a_callback_can_tell_the_host_but_a_kernel_cannot(bug):
    dev = emu.device()
    stream, x, done = dev.stream(), dev.zeros(4, name="x"), threading.Event()
    if bug:
        stream.launch(lambda out: (done.set(), out.fill(1)), writes=[x])
    else:
        stream.launch(lambda out: out.fill(1), writes=[x])
        stream.callback(done.set)
    done.wait()
    x.numpy()


@twins("use-after-free", "destroys notify 'ready', but rank 0's stream 1 may still wait")
def test_a_notify_is_destroyed_after_its_wait(bug):
    dev = emu.device()
    recorder, waiter, ready = dev.stream(), dev.stream(), dev.notify("ready")
    recorder.record(ready)
    waiter.wait(ready)
    until(lambda: waiter.executor.is_drained)
    (recorder if bug else waiter).synchronize()
    ready.destroy()


@twins("race", "waits for that event")
def test_a_wait_is_enqueued_after_the_events_record(bug):
    dev = emu.device()
    producer, consumer, filled, x, y = dev.stream(), dev.stream(), dev.event(), dev.zeros(4), dev.zeros(4)
    told = threading.Event()
    in_a_thread(lambda: (producer.launch(lambda out: out.fill(1), writes=[x]), producer.record(filled), told.set()))
    if not bug:
        told.wait()
    consumer.wait(filled)
    consumer.copy(y, x)


@pytest.mark.ranks(1, check=True)
@pytest.mark.parametrize("steps", [3, 40])
def test_a_producer_may_run_ahead_with_one_event(steps):
    dev = emu.device()
    producer, consumer, filled, result = dev.stream(), dev.stream(), dev.event(), dev.zeros(4)
    blocks, todo = [dev.empty(4) for _ in range(steps)], queue.Queue()

    def produce():
        for step, block in enumerate(blocks):
            producer.launch(lambda out, step=step: out.fill(step), writes=[block])
            producer.record(filled)
            todo.put(block)

    in_a_thread(produce)
    for _ in blocks:
        block = todo.get()
        consumer.wait(filled)
        consumer.copy(result, block)
    consumer.synchronize()
    assert result.numpy()[0] == steps - 1


@twins("race", "in a copy")
def test_a_synchronize_covers_only_the_tasks_before_it(bug):
    dev = emu.device()
    stream, x, y = dev.stream(), dev.zeros(4), dev.zeros(4)
    let_go = hold(stream)

    def copy_late():
        emu.device()
        until(lambda: stream.executor.sleepers)
        stream.copy(x, y)
        let_go()

    thread = threading.Thread(target=copy_late)
    thread.start()
    stream.synchronize()
    if not bug:
        thread.join()
        stream.synchronize()
    x.numpy()


@twins("race", "in a copy")
def test_destroying_a_communicator_waits_only_for_its_calls(bug):
    dev, comm = emu.device(), emu.world()
    stream, x, y = dev.stream(), dev.zeros(4), dev.zeros(4)
    comm.all_reduce(x, x, stream=stream)
    stream.copy(y, x)
    until(lambda: stream.executor.is_drained)
    comm.destroy()
    (y if bug else x).numpy()


@twins("use-after-free", "a copy that was still queued")
def test_memory_outlives_a_task_that_is_dropped(bug):
    dev = emu.device()
    stream, x, y = dev.stream(), dev.zeros(4), dev.zeros(4)
    stream.sleep(1000)
    stream.copy(x, y)
    if bug:
        x.free()
    stream.destroy(force=True)
    y.free()


@pytest.mark.ranks(1, check=True)
def test_a_task_behind_a_wait_that_never_ends_uses_nothing():
    dev = emu.device()
    stream, x, y = dev.stream(), dev.zeros(4), dev.zeros(4)
    stream.wait(dev.notify())
    stream.copy(x, y)
    x.free()
    stream.destroy(force=True)
    assert stream.executor.closed


@twins("leak", "made 40 communicators")
def test_a_communicator_holds_device_memory_until_it_is_destroyed(bug):
    dev, world = emu.device(), emu.world()
    x = dev.zeros(4)
    free_before = dev.memory_info()[0]
    for _ in range(40):
        comm = world.split([0], buffer_size=3)
        comm.all_reduce(x, x)
        dev.synchronize()
        if not bug:
            comm.destroy()
    assert free_before - dev.memory_info()[0] == (40 * 6 << 20 if bug else 0)


@pytest.mark.ranks(1, device_memory="10M")
def test_a_communicator_that_does_not_fit_is_refused():
    with pytest.raises(emu.EmuError, match=r"out of memory: 400 MiB wanted for .* 'world' \(twice HCCL_BUFFSIZE\)"):
        emu.world()
    emu.world(buffer_size=4)
    assert emu.device().memory_info()[0] == 2 << 20
