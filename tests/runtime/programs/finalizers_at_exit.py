"""Objects that are still alive at exit, and whose finalizers need a running rank. ``fails`` ends with an exception."""

import atexit
import sys
import threading
import typing

atexit.register(lambda: print("earlier exit function:", emu.device().array([7]).numpy()[0]))

import emu  # noqa: E402

FAILS = "fails" in sys.argv


class Log:
    is_open = True

    def __del__(self):
        self.is_open = False


class Trainer:
    def __init__(self, log):
        self.log = log
        self.comm = emu.world()
        self.stream = emu.device().stream()
        self.loss = emu.device().array([1.0], "f4")

    def __del__(self):
        if not FAILS:
            self.comm.all_reduce(self.loss, self.loss, stream=self.stream)
        self.stream.synchronize()
        if not FAILS:
            emu.barrier()
            print("loss:", self.loss.numpy()[0], "log is open:", self.log.is_open)
        self.loss.free()
        self.stream.destroy()
        self.comm.destroy()
        print("released", flush=True)


class InUse:
    def __del__(self):
        print("finalized under a running thread")


log = Log()
trainer = Trainer(log)
if FAILS:
    raise ValueError("on purpose")
typing.Optional[Trainer]  # noqa: UP045 (its cache keeps this module's globals alive to the very end)
started = threading.Event()
threading.Thread(
    target=eval("lambda thing, started, never: (started.set(), never.wait())", {}),  # with globals of its own
    args=(InUse(), started, threading.Event()),
    daemon=True,
).start()
started.wait()
