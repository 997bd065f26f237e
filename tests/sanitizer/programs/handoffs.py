"""Hands a buffer from one thread to another in each of Python's ways: ``handoffs.py [bug]``. It prints their names.

A way is a pair of functions, ``signal`` and ``wait``. The correct program writes the buffer before it signals, and the
faulty one just after. Either way, a lock that the check cannot see keeps the read back until the write is over.
"""

import _thread
import asyncio
import atexit
import concurrent.futures as futures
import functools
import logging
import multiprocessing.pool
import queue
import sys
import threading
import time

import emu

BUG = "bug" in sys.argv
made_before_the_first_call = threading.Lock()
dev = emu.device()


def poll(condition):
    while not condition():
        time.sleep(0.001)


def a_queue(kind):
    items = kind()
    return lambda: items.put(1), items.get


class WrappingQueue(queue.Queue):
    def _put(self, item):
        self.queue.append([item])


def room_in_a_queue():
    items = queue.Queue(maxsize=1)
    items.put(1)
    return items.get, lambda: items.put(2)


def an_emptied_queue():
    items = queue.Queue()
    items.put(1)
    return items.get, lambda: poll(items.empty)


def task_done():
    items = queue.Queue()
    items.put(1)
    return lambda: items.task_done(), items.join


def an_event(is_polled):
    event = threading.Event()
    return event.set, (lambda: poll(event.is_set)) if is_polled else event.wait


def a_cleared_event():
    busy = threading.Event()
    busy.set()
    return busy.clear, lambda: poll(lambda: not busy.is_set())


def a_semaphore(kind):
    semaphore = kind(1)
    semaphore.acquire()
    return semaphore.release, semaphore.__enter__


def a_barrier():
    barrier = threading.Barrier(2)
    return barrier.wait, barrier.wait


def a_lock(lock):
    done = []

    def signal():
        with lock:
            done.append(True)

    def is_done():
        with lock:
            return done

    return signal, lambda: poll(is_done)


def a_condition(lock):
    condition, done = threading.Condition(lock), []

    def signal():
        with condition:
            done.append(True)
            condition.notify()

    def wait():
        with condition:
            condition.wait_for(lambda: done)

    return signal, wait


def a_future(wait):
    future = futures.Future()
    return lambda: future.set_result(1), lambda: wait(future)


def a_failed_future():
    future = futures.Future()
    return lambda: future.set_exception(ValueError()), future.exception


def a_call_to_a_loop():
    loop = asyncio.new_event_loop()
    return lambda: loop.call_soon_threadsafe(loop.stop), lambda: (loop.run_forever(), loop.close())


async def awaited(future):
    await asyncio.wrap_future(future)


WAYS = {
    "Queue": a_queue(queue.Queue),
    "LifoQueue": a_queue(queue.LifoQueue),
    "PriorityQueue": a_queue(queue.PriorityQueue),
    "SimpleQueue": a_queue(queue.SimpleQueue),
    "subclass": a_queue(WrappingQueue),
    "room": room_in_a_queue(),
    "empty": an_emptied_queue(),
    "task_done": task_done(),
    "Event": an_event(is_polled=False),
    "is_set": an_event(is_polled=True),
    "clear": a_cleared_event(),
    "Semaphore": a_semaphore(threading.Semaphore),
    "BoundedSemaphore": a_semaphore(threading.BoundedSemaphore),
    "Barrier": a_barrier(),
    "Lock": a_lock(made_before_the_first_call),
    "RLock": a_lock(threading.RLock()),
    "Condition": a_condition(None),
    "Condition_of_a_Lock": a_condition(threading.Lock()),
    "result": a_future(futures.Future.result),
    "done": a_future(lambda future: poll(future.done)),
    "wait": a_future(lambda future: futures.wait([future])),
    "as_completed": a_future(lambda future: list(futures.as_completed([future]))),
    "exception": a_failed_future(),
    "wrap_future": a_future(lambda future: asyncio.run(awaited(future))),
    "call_soon_threadsafe": a_call_to_a_loop(),
}


class Handoff:
    """One buffer, with the halves of the work on it."""

    def __init__(self, name):
        print(name)
        self._buffer = dev.zeros(1, name=name)
        self._written = _thread.allocate_lock()
        self._written.acquire()

    def write(self):
        self._buffer.write([1])
        self._written.release()

    def write_and(self, signal):
        if not BUG:
            self.write()
        result = signal()
        if BUG:
            self.write()
        return result

    def read(self):
        with self._written:
            assert self._buffer.numpy()[0] == 1


def start(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    return thread


for name, (signal, wait) in WAYS.items():
    handoff = Handoff(name)
    start(handoff.write_and, signal)
    wait()
    handoff.read()

# To workers that are older than the write.
with futures.ThreadPoolExecutor(1) as pool:
    pool.submit(int).result()
    handoff = Handoff("submit")
    handoff.write_and(functools.partial(pool.submit, handoff.read)).result()

    handoff = Handoff("idle_worker")  # that a pool's worker is idle again orders nothing
    written = pool.submit(handoff.write)
    poll(lambda: pool._idle_semaphore._value and written._state == "FINISHED")
    pool.submit(int)
    if not BUG:
        written.result()
    handoff.read()

with multiprocessing.pool.ThreadPool(1) as pool:
    handoff = Handoff("ThreadPool")
    handoff.write_and(functools.partial(pool.apply_async, handoff.read)).get()

# An item orders only what came before it was put, even if later ones are in the queue already.
handoff, items = Handoff("earlier_item"), queue.Queue()
start(lambda: (handoff.write_and(lambda: items.put("first")), items.put("second")))
poll(lambda: len(items.queue) == 2)
items.get()
handoff.read()

# Two threads that log have not met.
handoff, logged, log = Handoff("logging"), [], logging.Logger("handoffs")
log.addHandler(logging.Handler())
log.handlers[0].emit = id
thread = start(lambda: (handoff.write(), log.error("written"), logged.append(True)))
poll(lambda: logged)
log.error("reading")
if not BUG:
    poll(lambda: not thread.is_alive())
handoff.read()

# The action of a barrier runs on whichever thread comes last.
handoff = Handoff("action")
barrier = threading.Barrier(2, action=None if BUG else handoff.read)
start(handoff.write_and, barrier.wait)
poll(lambda: barrier.n_waiting)
barrier.wait()
if BUG:
    handoff.read()

# Python joins the threads before it calls the exit functions.
handoff = Handoff("atexit")
start(handoff.write)
if BUG:
    handoff.read()
else:
    atexit.register(handoff.read)
