"""Generated programs whose finalizers and signal handlers call the emulator, checked against NumPy.

A seed fixes a program's steps. Garbage and real signals are injected at random points inside the emulator's own code,
on the program's threads and on the workers, so an interpreter that was left to itself would start the finalizers and
handlers right there.
"""

import contextlib
import gc
import random
import signal
import sys
import threading
import weakref

import numpy as np

import emu
from emu import acl
from emu.stream.worker import EmulatorThread

LENGTH = 8
STEPS = 60


def run(seed):
    """Run one program as a job. Returns how many finalizers and handlers ran; raises if anything went wrong."""
    counts = emu.run(rank_main, 1 + seed % 3, args=[seed], check=seed % 4 == 3, timeout=120)
    return sum(each[0] for each in counts), sum(each[1] for each in counts)


def rank_main(seed):
    rank = Rank(seed)
    with rank.disturbed():
        helper = threading.Thread(target=rank.guarded, args=[Driver(rank, seed + 10**6).run])
        if seed % 2:
            helper.start()
        Driver(rank, seed, emu.world()).run()
        if seed % 2:
            helper.join()
    rank.finish()
    return rank.finalizers_run, rank.handlers_run


class Rank:
    """What a rank's threads, finalizers and handlers share."""

    def __init__(self, seed):
        self.device = emu.device()
        assert acl.rt.set_device(self.device.id) == 0
        self.random = random.Random(f"{seed} {emu.rank()}")
        self.one = self.device.array([1], "i8")
        self.total = self.device.zeros(1, "i8")  # finalizers and handlers add to it, on any stream
        self.additions = []
        self.streams = []
        self.pool = []
        self.problems = []
        self.finalizers_run = self.handlers_run = 0
        self.is_in_handler = False

    def guarded(self, function, *arguments):
        try:
            assert not isinstance(threading.current_thread(), EmulatorThread), "it ran on a thread of the emulator's"
            emu.device()
            function(*arguments)
        except BaseException as error:
            self.problems.append(error)

    def add_one(self, stream):
        stream.reduce(self.total, self.one)
        self.additions.append(None)

    def on_signal(self, *_):
        if self.streams and not self.is_in_handler:
            self.is_in_handler = True
            self.handlers_run += 1
            self.guarded(self.random.choice([self.device.memory_info, self.add_and_wait, self.round_trip]))
            self.is_in_handler = False

    def add_and_wait(self):
        stream = self.random.choice(self.streams)
        self.add_one(stream)
        stream.synchronize()

    def round_trip(self):
        stream = self.random.choice(self.streams)
        copy, done = self.device.empty(1, "i8"), self.device.event()
        stream.copy(copy, self.one)
        stream.record(done)
        done.synchronize()
        assert copy.numpy().tolist() == [1]
        copy.free()

    @contextlib.contextmanager
    def disturbed(self):
        rate = self.random.choice([0.001, 0.004, 0.015])
        chance = random.Random(self.random.random()).random
        main = threading.get_ident()

        def at_each_call(frame, event, _):
            if chance() < rate and "/emu/" in frame.f_code.co_filename:
                signal.pthread_kill(main, signal.SIGUSR1)
                cycles = [[] for _ in range(20)]
                cycles.append(cycles)

        signal.signal(signal.SIGUSR1, self.on_signal)
        gc.set_threshold(self.random.choice([1, 10, 100]), 2, 2)
        threading.setprofile(at_each_call)
        sys.setprofile(at_each_call)
        try:
            yield
        finally:
            rate = 0
            sys.setprofile(None)
            signal.signal(signal.SIGUSR1, lambda *_: None)

    def finish(self):
        while True:
            before = self.finalizers_run
            self.device.synchronize()
            gc.collect()
            if self.finalizers_run == before:
                break
        if self.problems:
            raise self.problems[0]
        assert self.total.numpy().tolist() == [len(self.additions)]


class Tensor:
    """Owns a buffer, knows what that should hold, and ends in one of the ways that real wrappers do."""

    def __init__(self, rank, stream, values, ending, *, is_in_cycle):
        self.rank, self.stream, self.expected, self.ending = rank, stream, values, ending
        try:
            self.buffer = rank.pool.pop()
            emu.happens_after("pool")
        except IndexError:
            self.buffer = rank.device.empty(LENGTH, "i4")
        self.buffer.write(values)
        self.done = rank.device.event()
        self.me = self if is_in_cycle else None

    def check(self):
        assert self.buffer.numpy().tolist() == self.expected.tolist()

    def on_done(self):
        """As a callback, this makes a finished task hold the last reference."""

    def __del__(self):
        self.rank.guarded(self.ending, self)
        self.rank.finalizers_run += 1

    def wait_for_event_and_free(self):
        self.done.synchronize()
        self.check()
        self.buffer.free()
        self.done.destroy()

    def return_to_pool(self):
        self.stream.synchronize()
        self.check()
        emu.happens_before("pool")
        self.rank.pool.append(self.buffer)

    def save_on_a_new_stream(self):
        stream, saved = self.rank.device.stream(), self.rank.device.empty(LENGTH, "i4")
        stream.wait(self.done)
        stream.copy(saved, self.buffer)
        stream.destroy()
        assert saved.numpy().tolist() == self.expected.tolist()

    def enqueue_and_leave(self):
        self.rank.add_one(self.stream)

    def use_a_communicator(self):
        (comm,) = emu.Communicator.for_devices([self.rank.device.id])
        comm.all_reduce(self.buffer, self.buffer, stream=self.stream)
        comm.destroy()
        self.check()


ENDINGS = [
    Tensor.wait_for_event_and_free,
    Tensor.return_to_pool,
    Tensor.save_on_a_new_stream,
    Tensor.enqueue_and_leave,
    Tensor.use_a_communicator,
]


class Driver:
    """One thread's steps. With a communicator, all ranks take the same ones, so each knows the others' values."""

    def __init__(self, rank, seed, comm=None):
        self.rank, self.comm = rank, comm
        self.random = random.Random(seed)
        self.tensors = []

    def run(self):
        self.stream = self.rank.device.stream()
        self.rank.streams.append(self.stream)
        assert acl.rt.set_device(self.rank.device.id) == 0
        steps = [self.make, self.make, self.copy, self.reduce, self.launch, self.check, self.drop, self.use_pyacl]
        if self.comm:
            steps += [self.all_reduce, self.shift, self.exchange]
        for _ in range(STEPS):
            while len(self.tensors) < 2:
                self.make()
            self.random.choice(steps)()
        self.check()
        self.tensors.clear()

    def new(self, values):
        return Tensor(
            self.rank, self.stream, values, self.random.choice(ENDINGS), is_in_cycle=self.random.random() < 0.7
        )

    def values(self):
        return np.array([self.random.randrange(100) for _ in range(LENGTH)], "i4")

    def used(self, *tensors):
        for tensor in tensors:
            self.stream.record(tensor.done)

    def make(self):
        self.tensors.append(self.new(self.values()))

    def copy(self):
        dst, src = self.random.sample(self.tensors, 2)
        self.stream.copy(dst.buffer, src.buffer)
        dst.expected = src.expected
        self.used(dst, src)

    def reduce(self):
        dst, src = self.random.sample(self.tensors, 2)
        self.stream.reduce(dst.buffer, src.buffer)
        dst.expected = dst.expected + src.expected
        self.used(dst, src)

    def launch(self):
        tensor = self.random.choice(self.tensors)
        self.stream.launch(lambda x: np.add(x, len([[] for _ in range(200)]), out=x), writes=[tensor.buffer])
        tensor.expected = tensor.expected + 200
        self.used(tensor)

    def check(self):
        self.stream.synchronize()
        for tensor in self.tensors:
            tensor.check()

    def drop(self):
        tensor = self.tensors.pop(self.random.randrange(len(self.tensors)))
        if self.random.random() < 0.5:
            self.stream.callback(tensor.on_done)

    def use_pyacl(self):
        values, back = self.values(), np.zeros(LENGTH, "i4")
        pointer, code = acl.rt.malloc(values.nbytes, 0)
        owner = Cycle()
        weakref.finalize(owner, self.rank.guarded, free_pointer, pointer)
        assert code == acl.rt.memcpy(pointer, values.nbytes, acl.util.numpy_to_ptr(values), values.nbytes, 1) == 0
        assert acl.rt.memcpy(acl.util.numpy_to_ptr(back), values.nbytes, pointer, values.nbytes, 2) == 0
        assert back.tolist() == values.tolist()

    def all_reduce(self):
        values = self.values()
        tensor = self.new(values + self.comm.rank)
        self.comm.all_reduce(tensor.buffer, tensor.buffer, stream=self.stream)
        tensor.expected = sum(values + rank for rank in range(self.comm.size))
        self.used(tensor)
        self.tensors.append(tensor)

    def shift(self):
        rank, size, values = self.comm.rank, self.comm.size, self.values()
        sent, received = self.new(values + rank), self.new(values)
        items = [("send", sent.buffer, (rank + 1) % size), ("recv", received.buffer, (rank - 1) % size)]
        self.comm.batch_send_recv(items, stream=self.stream)
        received.expected = values + (rank - 1) % size
        self.used(sent, received)
        self.tensors.append(received)

    def exchange(self):
        number = self.random.randrange(1000)
        assert emu.exchange(number + self.comm.rank) == [number + rank for rank in range(self.comm.size)]


class Cycle:
    def __init__(self):
        self.me = self


def free_pointer(pointer):
    assert acl.rt.free(pointer) == 0, acl.get_recent_err_msg()
