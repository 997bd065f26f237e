import os
import sys

import pytest
from support import refused, run, started

import emu

KINDS = ["memory", "notify", "event"]


def make(kind):
    dev = emu.device()
    thing = dev.zeros(4) if kind == "memory" else getattr(dev, kind)()
    return thing, getattr(dev, f"open_{kind}"), thing.free if kind == "memory" else thing.destroy


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", KINDS)
def test_only_allowed_pids_open_a_key_and_only_while_the_object_lives(kind):
    thing, open_key, destroy = make(kind)
    pids = emu.exchange(os.getpid())
    key = emu.exchange(thing.export(allow=[1, pids[1]]))[0]
    if emu.rank() == 1:
        open_key(key)
    if emu.rank() == 2:
        with refused(107000, rf"pid {pids[2]} is not allowed; rank 0 exported it with allow=\[1, {pids[1]}\]"):
            open_key(key)
    emu.barrier()
    assert emu.exchange(thing.export(allow=[pids[2]]))[0] == key
    if emu.rank():
        open_key(key)
    emu.barrier()
    destroy()
    emu.barrier()
    with refused(107000, "rank 0 has (freed|destroyed)"):
        open_key(key)
    emu.barrier()


@pytest.mark.ranks(1)
def test_bad_keys_and_allow_lists_say_what_is_wrong():
    notify, open_notify, _ = make("notify")
    for allow in (5, "12", [0], [1.5]):
        with refused(107000, "list of process ids"):
            notify.export(allow=allow)
    key = notify.export()
    assert open_notify(f" {key}\r\n").id == open_notify(key.encode() + b"\0\0").id == notify.id
    with refused(107000, "without allow="):
        notify.export(allow=[1])
    with refused(107000, r"is for open_notify\(\), not open_memory"):
        emu.device().open_memory(key)
    for junk in ("", "../../etc/passwd", key[1:], None, notify):
        with refused(107000, "is not a key"):
            open_notify(junk)


def test_keys_work_between_programs_started_by_hand_until_the_exporter_dies(program):
    owner = program("""
        dev = emu.device(); x, n = dev.zeros(3, "i4"), dev.notify()
        print(x.export(), n.export(), flush=True)
        dev.default_stream.wait(n, timeout=80); dev.synchronize()
        print(x.numpy(), flush=True); input()
    """)
    peer = program(
        """
        dev = emu.device(1); s = dev.stream()
        s.copy(dev.open_memory(sys.argv[1]), dev.array([1, 2, 3], "i4")); s.record(dev.open_notify(sys.argv[2]))
        """,
        "peer.py",
    )
    with started(sys.executable, owner) as first:
        keys = first.stdout.readline().split()
        assert run(sys.executable, peer, *keys).stderr == ""
        assert first.stdout.readline() == "[1 2 3]\n"
    assert "has exited or died" in run(sys.executable, peer, *keys).stderr
