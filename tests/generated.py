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

import emu

STREAMS = 3


def generate(seed):
    """Returns the number of ranks, the steps, and the index of the message that the faulty twin does not record."""
    rng = random.Random(seed)
    size = rng.choice([2, 2, 3, 3, 4, 5, 8])
    steps, spent, reusable = [], [], []

    def message():
        source, target, notify = rng.randrange(size), rng.randrange(size), len(steps)
        how = rng.choice(["stream"] * 5 + ["callback", "thread", "timer", "after a timeout"])
        if reusable and how == "stream" and rng.random() < 0.5:
            source, target, notify = reusable.pop()
        spent.append((source, target, notify))
        return ("message", source, rng.randrange(STREAMS), target, rng.randrange(STREAMS), notify, how, delay())

    def delay():
        return rng.choice([0, 0, 0, 0, 0.001, 0.01, 0.03, 0.03, 0.25]) * rng.random() * 2

    for _ in range(rng.randrange(5, 40)):
        kind = rng.choice(
            ["message"] * 8 + ["event", "sync", "sync", "poll", "barrier", "epoch", "host", "sleep", "kernel"]
        )
        steps.append(
            message() if kind == "message" else (kind, rng.randrange(size), *rng.sample(range(STREAMS), 2), delay())
        )
        if kind == "epoch":  # every earlier record has been consumed
            reusable += spent
            spent.clear()
    steps.append(message())
    return size, steps, rng.choice([index for index, step in enumerate(steps) if step[0] == "message"])


def play(seed, faulty):
    _, steps, removed = generate(seed)
    import_late, restricted = seed % 2, seed % 3 == 0
    rank, dev = emu.rank(), emu.device()
    streams, event = [dev.stream() for _ in range(STREAMS)], dev.event()
    pids = emu.exchange(os.getpid())
    routes = {step[5]: (step[1], step[3]) for step in steps if step[0] == "message"}
    own = {name: dev.notify(f"n{name}") for name, (_, target) in routes.items() if target == rank}
    exports = {
        name: own[name].export([pids[routes[name][0]]] if restricted else None)
        for name in own
        if routes[name][0] != rank
    }
    keys = {name: key for part in emu.exchange(exports) for name, key in part.items()}
    opened = dict(own)
    if not import_late:
        opened.update({name: dev.open_notify(key) for name, key in keys.items() if routes[name][0] == rank})
        emu.barrier()

    def record(index, stream, name):
        emu.device()
        notify = opened.get(name) or dev.open_notify(keys[name])
        if not (faulty and index == removed):
            stream.record(notify)

    def send(index, stream, name, how, delay):
        def later():
            time.sleep(delay)
            record(index, side, name)

        side = streams[stream] if how == "stream" else dev.stream()
        if how == "stream":
            record(index, side, name)
        elif how == "callback":
            streams[stream].callback(later, blocking=index % 2)
        elif how == "thread":
            threading.Thread(target=later).start()
        elif how == "timer":
            threading.Timer(delay, record, (index, side, name)).start()
        else:
            blocked, gate = dev.stream(), dev.notify()
            blocked.wait(gate)
            with contextlib.suppress(emu.EmuError):
                blocked.synchronize(timeout=delay)
            side.record(gate)
            record(index, side, name)

    for index, (kind, actor, *rest) in enumerate(steps):
        if kind == "message":
            stream, target, target_stream, name, how, delay = rest
            if rank == actor:
                send(index, stream, name, how, delay)
            if rank == target:
                streams[target_stream].wait(own[name])
        elif kind in ("barrier", "epoch"):
            if kind == "epoch":
                dev.synchronize()
            emu.barrier()
        elif rank == actor:
            first, second, delay = streams[rest[0]], streams[rest[1]], rest[2]
            if kind == "event":
                first.record(event)
                second.wait(event)
            elif kind == "sync":
                first.synchronize()
            elif kind == "poll":
                with contextlib.suppress(emu.EmuError):
                    first.synchronize(timeout=delay)
            elif kind == "host":
                time.sleep(delay)
            elif kind == "sleep":
                first.sleep(delay)
            else:
                first.launch(lambda delay=delay: time.sleep(delay))
    if import_late:
        dev.synchronize()
        emu.barrier()


def complaint(seed, faulty):
    """Run one program, and say what was wrong with its diagnosis; nothing if it was right."""
    size, steps, removed = generate(seed)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        emurun = [Path(sys.executable).with_name("emurun"), "-n", str(size), "--report", report]
        limits = ["--notify-timeout", "inf", "--timeout", "80"]  # so only a proof ends a hang in time
        done = subprocess.run(
            [*emurun, *limits, __file__, str(seed), *["faulty"] * faulty], capture_output=True, text=True, timeout=200
        )
        findings = json.loads(report.read_text())["findings"]
    if faulty:
        source, name = steps[removed][1], f"notify 'n{steps[removed][5]}'"
        right = (
            done.returncode == 3
            and [finding["kind"] for finding in findings] in (["deadlock"], ["rank-exited"])
            and source in findings[0]["culprits"]
            and any(name in site["what"] and site["role"] == "cause" for site in findings[0]["sites"])
        )
    else:
        right = (done.returncode, findings, done.stderr) == (0, [], "")
    return "" if right else f"seed {seed}, {'faulty' if faulty else 'correct'}: status {done.returncode}\n{done.stderr}"


if __name__ == "__main__":
    play(int(sys.argv[1]), "faulty" in sys.argv)
