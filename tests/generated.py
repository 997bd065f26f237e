"""Random programs that are correct by construction, and the same with one record removed.

A program is a list of steps in which every record comes before its wait. Each rank does its own steps in that order,
so the list is itself a schedule that runs to the end. As a script, this file is one rank of one such program:

    emurun -n RANKS generated.py SEED [faulty]
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import emu

STREAMS = 3


class Message(NamedTuple):
    """One rank records a notify, and another, or the same, waits on it."""

    source: int
    source_stream: int
    target: int
    target_stream: int
    notify: int
    how: str  # the record is enqueued: "stream", "callback", "thread", "timer" or "after a timeout"
    delay: float


class Action(NamedTuple):
    """Any other step. All ranks do a "barrier" or an "epoch"; only ``rank`` does the rest."""

    kind: str
    rank: int
    stream: int
    other_stream: int
    delay: float


class Program(NamedTuple):
    size: int
    steps: list[Message | Action]
    removed: int  # the index of the message that the faulty twin does not record


def generate(seed):
    rng = random.Random(seed)
    size = rng.choice([2, 2, 3, 3, 4, 5, 8])
    steps = []
    in_flight = []  # the messages since the last epoch
    consumed = []  # earlier messages, whose notifies can be used again

    def message():
        source = rng.randrange(size)
        target = rng.randrange(size)
        notify = len(steps)
        how = rng.choice(["stream"] * 5 + ["callback", "thread", "timer", "after a timeout"])
        if consumed and how == "stream" and rng.random() < 0.5:
            earlier = consumed.pop()
            source, target, notify = earlier.source, earlier.target, earlier.notify
        made = Message(source, rng.randrange(STREAMS), target, rng.randrange(STREAMS), notify, how, delay())
        in_flight.append(made)
        return made

    def delay():
        return rng.choice([0, 0, 0, 0, 0.001, 0.01, 0.03, 0.03, 0.25]) * rng.random() * 2

    kinds = ["message"] * 8 + ["event", "sync", "sync", "poll", "barrier", "epoch", "host", "sleep", "kernel"]
    for _ in range(rng.randrange(5, 40)):
        kind = rng.choice(kinds)
        if kind == "message":
            steps.append(message())
        else:
            steps.append(Action(kind, rng.randrange(size), *rng.sample(range(STREAMS), 2), delay()))
        if kind == "epoch":  # every earlier record has been consumed
            consumed += in_flight
            in_flight.clear()
    steps.append(message())
    removed = rng.choice([index for index, step in enumerate(steps) if isinstance(step, Message)])
    return Program(size, steps, removed)


class Player:
    """This process, as one rank of a generated program."""

    def __init__(self, seed, *, faulty):
        self.program = generate(seed)
        self.faulty = faulty
        self.imports_late = seed % 2 == 1
        self.rank = emu.rank()
        self.dev = emu.device()
        self.streams = [self.dev.stream() for _ in range(STREAMS)]
        self.event = self.dev.event()
        self.share_notifies(restricted=seed % 3 == 0)

    def share_notifies(self, *, restricted):
        pids = emu.exchange(os.getpid())
        routes = {step.notify: step for step in self.program.steps if isinstance(step, Message)}
        self.notifies = {}
        exports = {}
        for name, route in routes.items():
            if route.target == self.rank:
                self.notifies[name] = self.dev.notify(f"n{name}")
                if route.source != self.rank:
                    exports[name] = self.notifies[name].export([pids[route.source]] if restricted else None)
        self.keys = {name: key for part in emu.exchange(exports) for name, key in part.items()}
        if not self.imports_late:
            for name, key in self.keys.items():
                if routes[name].source == self.rank:
                    self.notifies[name] = self.dev.open_notify(key)
            emu.barrier()

    def play(self):
        for index, step in enumerate(self.program.steps):
            if isinstance(step, Message):
                if self.rank == step.source:
                    self.send(index, step)
                if self.rank == step.target:
                    self.streams[step.target_stream].wait(self.notifies[step.notify])
            elif step.kind == "barrier":
                emu.barrier()
            elif step.kind == "epoch":
                self.finish_together()
            elif self.rank == step.rank:
                self.act(step)
        if self.imports_late:  # a key cannot be opened once its owner has left
            self.finish_together()

    def finish_together(self):
        self.dev.synchronize()
        emu.barrier()

    def send(self, index, message):
        stream = self.streams[message.source_stream] if message.how == "stream" else self.dev.stream()

        def record():
            emu.device()
            notify = self.notifies.get(message.notify) or self.dev.open_notify(self.keys[message.notify])
            if not (self.faulty and index == self.program.removed):
                stream.record(notify)

        def record_later():
            time.sleep(message.delay)
            record()

        if message.how == "stream":
            record()
        elif message.how == "callback":
            self.streams[message.source_stream].callback(record_later, blocking=index % 2 == 1)
        elif message.how == "thread":
            threading.Thread(target=record_later).start()
        elif message.how == "timer":
            threading.Timer(message.delay, record).start()
        else:
            blocked = self.dev.stream()
            gate = self.dev.notify()
            blocked.wait(gate)
            with contextlib.suppress(emu.EmuError):
                blocked.synchronize(timeout=message.delay)
            stream.record(gate)
            record()

    def act(self, action):
        stream = self.streams[action.stream]
        if action.kind == "event":
            stream.record(self.event)
            self.streams[action.other_stream].wait(self.event)
        elif action.kind == "sync":
            stream.synchronize()
        elif action.kind == "poll":
            with contextlib.suppress(emu.EmuError):
                stream.synchronize(timeout=action.delay)
        elif action.kind == "host":
            time.sleep(action.delay)
        elif action.kind == "sleep":
            stream.sleep(action.delay)
        else:
            stream.launch(lambda: time.sleep(action.delay))


def complaint(seed, faulty):
    """Run one program, and say what was wrong with its diagnosis; nothing if it was right."""
    program = generate(seed)
    arguments = [str(seed), "faulty"] if faulty else [str(seed)]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        emurun = [Path(sys.executable).with_name("emurun"), "-n", str(program.size), "--report", report]
        limits = ["--notify-timeout", "inf", "--timeout", "80"]  # so only a proof ends a hang in time
        done = subprocess.run([*emurun, *limits, __file__, *arguments], capture_output=True, text=True, timeout=200)
        findings = json.loads(report.read_text())["findings"]
    if faulty:
        removed = program.steps[program.removed]
        name = f"notify 'n{removed.notify}'"
        right = (
            done.returncode == 3
            and [finding["kind"] for finding in findings] in (["deadlock"], ["rank-exited"])
            and removed.source in findings[0]["culprits"]
            and any(name in site["what"] and site["role"] == "cause" for site in findings[0]["sites"])
        )
    else:
        right = (done.returncode, findings, done.stderr) == (0, [], "")
    return "" if right else f"seed {seed}, {'faulty' if faulty else 'correct'}: status {done.returncode}\n{done.stderr}"


if __name__ == "__main__":
    Player(int(sys.argv[1]), faulty="faulty" in sys.argv).play()
