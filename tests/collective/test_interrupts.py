"""Ctrl-C and signal handlers at any point of a collective, which the synchronizing thread may be running itself."""

import itertools
import signal
import sys

import numpy as np
import pytest
from support import until

import emu


def at_point(nth, action, body):
    """Run ``body``, with ``action`` at the nth place where Python would run a handler. Whether there was one."""
    points = itertools.count()
    reached = []

    def profile(frame, event, _):
        # Not in a finalizer or a generator that is being closed, whose exceptions Python drops.
        if event in ("call", "c_return") and "/emu/" in frame.f_code.co_filename and not frame.f_code.co_flags & 0x20:  # noqa: SIM102
            if frame.f_code.co_name not in ("__del__", "_release") and next(points) == nth:
                reached.append(True)
                action()

    sys.setprofile(profile)
    try:
        body()
    finally:
        sys.setprofile(None)
    return bool(reached)


class Loop:
    """A communicator whose worker dozes, so that its calls are hurried."""

    def __init__(self, dev, count):
        (self.comm,), self.stream = emu.Communicator.for_devices([dev.id]), dev.stream()
        self.send, self.recv, self.values = dev.zeros(count), dev.zeros(count), itertools.count(1)

    def call(self):
        self.comm.all_reduce(self.send, self.recv, stream=self.stream)
        self.stream.synchronize()

    def check(self):
        value = next(self.values)
        self.send.write(np.full(self.send.size, value, "f4"))
        self.call()
        assert (self.recv.numpy() == value).all()

    def warm(self):
        until(lambda: self.check() or self.stream.executor._doze.is_on)


@pytest.mark.parametrize("count", [8, 1 << 19], ids=["done by the last", "done by a worker"])
def test_after_ctrl_c_calls_are_right_or_say_why_not(emu_device, count):
    def ctrl_c():
        raise KeyboardInterrupt

    loop, survived = Loop(emu_device, count), 0
    for nth in itertools.count():
        loop.warm()
        try:
            if not at_point(nth, ctrl_c, loop.call):
                break
        except KeyboardInterrupt:
            pass
        try:
            loop.stream.synchronize(timeout=60)
            loop.check()
            survived += 1
        except emu.EmuError as error:
            assert "on rank 0, or was dropped or interrupted there" in str(error)
            loop = Loop(emu_device, count)
    assert survived > 40


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_a_handler_can_synchronize_and_enqueue(emu_device, number):
    loop, snapshot = Loop(emu_device, 8), emu_device.zeros(8)

    def checkpoint(*_):
        loop.stream.synchronize()
        loop.stream.copy(snapshot, loop.send)

    for nth in itertools.count():
        loop.warm()
        previous = signal.signal(number, checkpoint)
        try:
            if not at_point(nth, checkpoint, loop.call):
                break
        finally:
            signal.signal(number, previous)
        loop.stream.synchronize()
        assert snapshot.numpy()[0] == loop.send.numpy()[0] == loop.recv.numpy()[0]
    assert nth > 20


def test_a_handlers_own_collective_is_run_or_refused(emu_device):
    loop, outcomes = Loop(emu_device, 8), set()

    def enqueue():
        loop.comm.all_reduce(loop.send, loop.recv, stream=loop.stream)

    for nth in itertools.count():
        loop.check()
        try:
            if not at_point(nth, enqueue, enqueue):
                break
            outcomes.add("run")
        except emu.EmuError as error:
            outcomes.add(str(error))
        loop.stream.synchronize()
    assert outcomes == {"run", "a signal handler made a call on this communicator in the middle of another"}


def test_a_worker_that_finds_a_task_nobody_hurried_stops_dozing(emu_device):
    loop = Loop(emu_device, 8)
    doze = loop.stream.executor._doze

    def is_alert_after_a_poll():
        loop.warm()
        loop.comm.all_reduce(loop.send, loop.recv, stream=loop.stream)
        until(loop.stream.query)
        loop.check()
        return doze._alert_until and not doze.is_on

    assert until(is_alert_after_a_poll)
