"""--check: faulty programs and their clean twins, as in test_catalogue.py."""

import json
import os
import re
import textwrap

import pytest
from support import EMURUN, ROOT, run

RUNS = int(os.environ.get("EMU_TEST_RUNS", "1"))  # of each program; all must give the same verdict

SETUP = """
BUG = "bug" in sys.argv
rank, dev, comm = emu.rank(), emu.device(), emu.world()
s, t, e, n, ack = dev.stream(), dev.stream(), dev.event(), dev.notify("full"), dev.notify("ack")
x, y, one = dev.zeros(8, name="x"), dev.zeros(8, name="y"), dev.array(np.ones(8, "f4"))
keys = emu.exchange((x.export(), n.export(), ack.export()))[(rank + 1) % emu.world_size()]
peer_x, peer_n, peer_ack = dev.open_memory(keys[0]), dev.open_notify(keys[1]), dev.open_notify(keys[2])
emu.barrier()
def order(first, second): first.record(e); second.wait(e)
"""

CASES = {
    "refilled_on_another_stream": (1, "race", r"stream 1 writes bytes \[0, 32\) of buffer 'x'.*an\s+event", """
        for _ in range(50):
            s.copy(y, x)  # HERE
            if not BUG: order(s, t)
            t.copy(x, one)  # HERE
            order(t, s)
    """),
    "overlapping_views": (1, "race", r"bytes \[12, 16\)", """
        s.copy(x[:4], one[:4])  # HERE
        t.copy(x[4 - BUG:][:4], one[:4])  # HERE
    """),
    "host_reads_too_early": (1, "race", r"use\s+synchronize", """
        s.launch(lambda out: out.fill(2), writes=[x])  # HERE
        time.sleep(0.02) if BUG else s.synchronize()
        x.numpy()  # HERE
    """),
    "host_overwrites_a_source": (1, "race", "", """
        s.copy(y, x)  # HERE
        while not (BUG or s.query()): pass
        x.write(np.ones(8))  # HERE
    """),
    "wrong_stream_synchronized": (1, "race", "", """
        s.copy(y, x); s.record(e)  # HERE
        (t if BUG else e).synchronize()
        y.numpy()  # HERE
    """),
    "event_recorded_too_early": (1, "race", "", """
        if BUG: s.record(e)
        s.copy(x, one)  # HERE
        if not BUG: s.record(e)
        t.wait(e); t.copy(y, x)  # HERE
    """),
    "notify_recorded_on_another_stream": (2, "race", r"rank 0's stream 0 writes.*rank 1's stream 0 reads.*a\s+notify", """
        if rank == 0:
            s.copy(peer_x, one)  # HERE
            (t if BUG else s).record(peer_n)
        else:
            s.wait(n); s.copy(y, x)  # HERE
    """),
    "barrier_without_synchronize": (4, "race", "", """
        s.copy(peer_x, one)  # HERE
        if not BUG: s.synchronize()
        emu.barrier(); x.numpy()  # HERE
    """),
    "rdma_write_not_awaited": (2, "race", "RDMA", """
        s.rdma_send(dev.queue_pair().post_write(peer_x, one)); s.record(peer_n)  # HERE
        (t if BUG else s).wait(n); s.copy(y, x)  # HERE
    """),
    "copy_among_reductions": (2, "race", "reduces into", """
        s.reduce(peer_x, one)  # HERE
        (t.copy if BUG else t.reduce)(x, one)  # HERE
    """),
    "thread_not_joined": (1, "race", "join", """
        thread = threading.Thread(target=lambda: x.write(np.ones(8)))  # HERE
        x.write(np.zeros(8)); thread.start()
        time.sleep(0.02) if BUG else thread.join()
        x.numpy()  # HERE
        thread.join()
    """),
    "non_blocking_callback": (1, "race", "", """
        s.callback(lambda: x.numpy(), blocking=not BUG)  # HERE
        s.copy(x, one)  # HERE
    """),
    "order_through_a_file": (2, "race", "happens_before", """
        flag = __file__ + os.environ["EMU_JOB"]
        if rank == 0:
            peer_x.write(np.ones(8))  # HERE
            BUG or emu.happens_before("flag"); open(flag, "w")
        else:
            while not os.path.exists(flag): time.sleep(0.001)
            emu.happens_after("flag"); x.numpy()  # HERE
    """),
    "a_broadcast_is_no_barrier": (2, "race", "", """
        if rank == 1: s.copy(peer_x, one)  # HERE
        comm.split([0, 1], algorithm="ring").broadcast(y, root=0 if BUG else 1, stream=s)
        if rank == 0: s.copy(y, x)  # HERE
    """),
    "a_send_orders_one_way": (2, "race", "", """
        if rank == 0: s.copy(peer_x, one)  # HERE
        (comm.send if rank == BUG else comm.recv)(y, 1 - rank, stream=s)
        if rank == 1: s.copy(y, x)  # HERE
    """),
    "collective_result_read_on_another_stream": (3, "race", "all_reduce", """
        comm.all_reduce(one, y, stream=s)  # HERE
        (t if BUG else s).copy(x, y)  # HERE
    """),
    "two_streams_on_one_communicator": (2, "race", r"each\s+other's\s+notifies", """
        comm.all_reduce(x, x, stream=s)  # HERE
        if not BUG: order(s, t)
        comm.all_reduce(y, y, stream=t)  # HERE
    """),
    "a_send_beside_a_collective": (2, "race", "communicator 'world'", """
        comm.all_reduce(x, x, stream=s)  # HERE
        (comm.send if rank else comm.recv)(y, 1 - rank, stream=t if BUG else s)  # HERE
    """),
    "freed_while_queued": (1, "use-after-free", "frees buffer 'y'", """
        s.copy(x, y)  # HERE
        if not BUG: s.synchronize()
        y.free()  # HERE
    """),
    "freed_after_a_lucky_sleep": (1, "use-after-free", "", """
        s.copy(x, y)  # HERE
        time.sleep(0.05) if BUG else dev.synchronize()
        y.free()  # HERE
    """),
    "freed_under_an_importer": (2, "use-after-free", "", """
        if rank == 1: s.copy(y, peer_x); s.synchronize()  # HERE
        if not BUG: emu.barrier()
        if rank == 0: x.free()  # HERE
    """),
    "import_closed_while_in_use": (2, "use-after-free", "closes its import", """
        s.copy(y, peer_x)  # HERE
        if not BUG: s.synchronize()
        peer_x.free()  # HERE
    """),
    "half_written": (1, "uninitialized-read", "allocated buffer 'z'", """
        z = dev.empty(8, name="z")  # HERE
        s.copy(z[: 8 - BUG], one[: 8 - BUG]); s.synchronize()
        assert np.isnan(z.numpy()[7]) == BUG  # HERE
    """),
    "reduced_into_fresh_memory": (1, "uninitialized-read", "", "s.reduce((dev.empty if BUG else dev.zeros)(8), one)  # HERE"),
    "gap_of_a_v_gather": (2, "uninitialized-read", "", """
        z = dev.empty(5); comm.all_gather_v(one[:2], z, [2, 2], [0, 3]); dev.synchronize()
        z[: 2 + BUG].numpy()  # HERE
    """),
    "lucky_reuse_of_a_notify": (2, "lost-signal", "can merge", """
        for _ in range(3):
            if rank == 0:
                s.record(peer_n)  # HERE
                s.sleep(0.03) if BUG else s.wait(ack)
            else:
                s.wait(n)
                if not BUG: s.record(peer_ack)
    """),
    "record_never_consumed": (2, "lost-signal", "no wait ever consumed", """
        s.record(peer_n)  # HERE
        if not BUG: s.wait(n)
    """),
    "notify_per_step": (2, "leak", "300 notifies", """
        for _ in range(300):
            fresh = dev.notify()  # HERE
            if not BUG: fresh.destroy()
    """),
    "exported_buffer_per_step": (1, "leak", "300 exported buffers", """
        kept = [dev.empty(1) for _ in range(300)]
        for buffer in kept * BUG: buffer.export()  # HERE
    """),
}  # fmt: skip


def checked(path, *argv, env=None):
    done = run(EMURUN, "--check", "--report", path.with_name("r.json"), *argv, env=env, cwd=ROOT)
    return done, json.loads(path.with_name("r.json").read_text())["findings"]


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_found_and_its_twin_is_clean(program, name):
    ranks, kind, says, source = CASES[name]
    path = program(SETUP + textwrap.dedent(source) + "\ndev.synchronize(); emu.barrier()\n")
    marked = {number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# HERE")}
    for _ in range(RUNS):
        done, findings = checked(path, "-n", ranks, path, "bug")
        assert (done.returncode, findings[0]["kind"]) == (3, kind), done.stderr
        assert marked <= {site["line"] for site in findings[0]["sites"]} and re.search(says, done.stderr, re.DOTALL), (
            done.stderr
        )
        assert len(findings) == 1 or kind == "use-after-free", done.stderr  # whose task may also fail
        done, findings = checked(path, "-n", ranks, path)
        assert (done.returncode, done.stderr, findings) == (0, "", [])


@pytest.mark.parametrize(
    "command",
    ["-n 4 tour.py", "-n 5 ring_allreduce.py --mib 0.1", "-n 4 --servers 2 data_parallel.py", "-n 3 hangs/short_loop.py --fixed",
     "-n 3 hangs/wait_first.py --fixed", "-n 2 hangs/no_ack.py --fixed", "-n 2 hangs/slow_loader.py --fixed"],
)  # fmt: skip
def test_the_examples_are_clean(tmp_path, command):
    done, findings = checked(tmp_path / "r", *re.sub(r"(\S+\.py)", r"examples/\1", command).split())
    assert (done.returncode, findings) == (0, []), done.stderr


def test_a_wait_removed_from_the_ring_is_caught(tmp_path):
    source = (ROOT / "examples/ring_allreduce.py").read_text()
    path = tmp_path / "ring.py"
    path.write_text(source.replace("    s.record(right_arrived)\n    s.wait(arrived)\n", ""))
    assert checked(path, "-n", 3, path, "--mib", 0.01)[1][0]["kind"] == "race"


@pytest.mark.parametrize(("removed", "kind"), [("ready", "race"), ("join", "race"), ("done", "lost-signal")])
def test_a_wait_removed_from_a_schedule_is_caught(program, removed, kind):
    path = program(f"""
        from emu.collective import lowering
        whole = lowering.lower
        lowering.lower = lambda *args: (each for each in whole(*args) if getattr(each, "kind", "") != {removed!r})
        x = emu.device().zeros(64)
        comm = emu.world(algorithm="multi-ring"); comm.all_reduce(x, x); comm.all_reduce(x, x)
        emu.device().synchronize(); emu.barrier()
    """)
    first = checked(path, "-n", 4, path)[1][0]
    assert first["kind"] == kind and "world" in first["message"]


def test_an_early_threads_join_and_a_forced_destroy_give_order(program):
    path = program("""
        made = []
        thread = threading.Thread(target=lambda: (time.sleep(0.1), made.append(emu.device().zeros(4))))
        thread.start(); thread.join(); made[0].numpy()
        s, ran = emu.device().stream(), threading.Event()
        s.launch(lambda out: ran.set(), writes=made); ran.wait(); s.destroy(force=True); made[0].free()
    """)
    assert checked(path, path)[1] == []


def test_a_killed_rank_makes_the_check_incomplete_and_invents_nothing(tmp_path):
    _, findings = checked(
        tmp_path / "r", "-n", 3, "--fault", "kill:rank=1,nth=9", "examples/ring_allreduce.py", "--mib", 0.01
    )
    assert [finding["kind"] for finding in findings] == ["rank-failed", "incomplete-check"]


def test_a_race_is_found_in_a_job_that_hangs(program):
    path = program(SETUP + "s.copy(x, one); t.copy(y, x); s.wait(n); dev.synchronize()")
    assert [finding["kind"] for finding in checked(path, "-n", 2, path)[1]][:2] == ["race", "deadlock"]


def test_pytest_checks_on_request(pytester):
    pytester.makepyfile("""
        import emu, pytest
        def racy():
            dev = emu.device(); x = dev.zeros(1); dev.stream().copy(x, x); x.write([1])
        @pytest.mark.ranks(1)
        def test_ranks(): racy()
        def test_alone(emu_device): racy()
        @pytest.mark.ranks(1, check=True, expect="race")
        def test_expected(): racy()
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=3)
    pytester.runpytest_subprocess("--emu-check").assert_outcomes(passed=2, failed=1, errors=1)
