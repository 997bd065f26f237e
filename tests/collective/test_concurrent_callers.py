"""Threads and signal handlers that make or destroy the same communicator, or ask it for the same thing."""

import concurrent.futures
import signal
import threading

import pytest
from support import hold, until

import emu
from emu import hcomm
from emu.core import safepoints


def when_main_thread_blocks(handler):
    """Run ``handler`` as a signal handler, inside the main thread's next wait."""
    main = threading.get_ident()
    signal.signal(signal.SIGUSR1, lambda *_: handler())

    def send_signal():
        until(lambda: main in safepoints.sleepers)
        signal.pthread_kill(main, signal.SIGUSR1)

    threading.Thread(target=send_signal).start()


def on_own_device(function):
    emu.device()
    return function()


def total(comm):
    x = emu.device().array([comm.rank + 1], "i4")
    comm.all_reduce(x, x)
    emu.device().synchronize()
    return int(x.numpy()[0])


def _interrupt_one_of_two_callers_of_world(go):
    if emu.rank() == 1:
        until(go.exists)
        return total(emu.world())

    def interrupt():
        raise KeyboardInterrupt

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other_caller = pool.submit(emu.world)
        until(lambda: safepoints.sleepers)
        when_main_thread_blocks(interrupt)
        with pytest.raises(KeyboardInterrupt):
            emu.world()
        go.touch()
        assert other_caller.result() is emu.world()
    return total(emu.world())


def test_a_caller_that_gives_up_does_not_destroy_the_world_under_another(tmp_path):
    assert emu.run(_interrupt_one_of_two_callers_of_world, 2, args=[tmp_path / "go"], timeout=30) == [3, 3]


def _ask_twice_for_one_channel(go, second_caller):
    comm = emu.world()
    own = emu.device().array([comm.rank + 1], "i4")

    def ask():
        return hcomm.channels(comm, [1 - comm.rank], memory={"own": own})

    def ask_with_the_peer_let_in():
        threading.Thread(target=lambda: (until(lambda: safepoints.sleepers), go.touch())).start()
        answers.append(ask())

    answers = []
    if comm.rank == 1:
        until(go.exists)
        answers = [ask()] * 2
    elif second_caller == "handler":
        when_main_thread_blocks(ask_with_the_peer_let_in)
        answers.append(ask())
    else:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(on_own_device, ask) for _ in range(2)]
            until(lambda: len(safepoints.sleepers) == 2)
            go.touch()
            answers = [call.result() for call in calls]
    assert answers[0] == answers[1]
    window = hcomm.Window(comm, own)  # the two ranks' offers are still in step
    seen = [int(each.numpy()[0]) for each in (answers[0][0].peer_memory["own"], window.peer(1 - comm.rank))]
    emu.barrier()
    return seen


@pytest.mark.parametrize("second_caller", ["thread", "handler"])
def test_callers_that_ask_for_one_channel_at_once_share_it(tmp_path, second_caller):
    results = emu.run(_ask_twice_for_one_channel, 2, args=[tmp_path / "go", second_caller], timeout=30)
    assert results == [[2, 2], [1, 1]]


def _call_during_destroy(go):
    """Rank 0's handler enqueues a call when destroy() is past the collectives, and waits for an HCOMM thread."""
    comm = emu.world(algorithm="ring")
    dev = emu.device()
    x = dev.array([comm.rank + 1] * 4, "i4")
    comm.all_reduce(x, x)
    dev.synchronize()
    if comm.rank == 1:
        until(go.exists)
        comm.all_reduce(x, x)
    else:
        release = hold(hcomm.Thread(comm).stream)

        def handler():
            comm.all_reduce(x, x)
            release()
            go.touch()

        when_main_thread_blocks(handler)
    comm.destroy()
    return x.numpy().tolist()


def test_destroy_waits_for_a_call_that_a_handler_makes_meanwhile(tmp_path):
    assert emu.run(_call_during_destroy, 2, args=[tmp_path / "go"], timeout=30) == [[6] * 4] * 2
