"""Faulty programs and their clean twins. Each is one text: with BUG set it has the fault.

The lines that the report must name end in "# HERE".
"""

import json
import re
import textwrap
from typing import NamedTuple

import pytest
from support import EMURUN, run

# A ring: each rank owns two notifies, and has opened those of its right neighbour.
RING = """
BUG = "bug" in sys.argv
rank, size, dev = emu.rank(), emu.world_size(), emu.device()
s, mine, ack = dev.stream(), dev.notify("ready"), dev.notify("ack")
pids = emu.exchange(os.getpid())
allow = [pids[rank - 1]] if "allow" in sys.argv else None
keys = emu.exchange((mine.export(allow), ack.export(allow)))
right, right_ack = map(dev.open_notify, keys[(rank + 1) % size])
emu.barrier()
def in_thread(function, **options):
    thread = threading.Thread(target=lambda: (emu.device(), function()), **options)
    thread.start()
    return thread
"""


class Case(NamedTuple):
    ranks: int
    kind: str
    culprits: list
    source: str
    says: str = ""  # a pattern that the printed report must have
    status: int = 3
    options: tuple = ()  # of the faulty run
    arguments: tuple = ()


SHORT = ("--notify-timeout", 1)
TOKEN = """
    for _ in range(2 if BUG and rank == 1 else 3):
        if rank == 0: s.record(right)
        s.wait(mine)  # HERE
        if rank != 0: s.record(right)
    s.synchronize()
"""
WAIT_FIRST = """
    if not BUG: s.record(right)
    s.wait(mine)  # HERE
    if BUG: s.record(right)  # HERE
    s.synchronize()
"""


def late(how):
    """Rank 0 does something for ever before it records."""
    return f"""
    if rank == 0 and BUG:
        {how}  # HERE
    s.record(right); s.wait(mine); s.synchronize(); emu.barrier()
    """


CASES = {
    "cycle_of_2": Case(2, "deadlock", [0, 1], WAIT_FIRST, r"0 -> 1 -> 0.*\(EI0002\)"),
    "cycle_of_64": Case(64, "deadlock", list(range(64)), WAIT_FIRST, "ranks 0-63 wait for each other"),
    "cycle_found_at_exit": Case(3, "deadlock", [0, 1, 2], WAIT_FIRST.replace("s.synchronize()", "")),
    "cycle_behind_a_full_queue": Case(2, "deadlock", [0, 1], WAIT_FIRST.replace("s.synchronize()", "[s.sleep(0) for _ in range(3000)]"), "and 204. more"),
    "cycle_with_joining_threads": Case(2, "deadlock", [0, 1], WAIT_FIRST.replace("s.synchronize()", "in_thread(s.synchronize).join()")),
    "cycle_after_main_has_returned": Case(2, "deadlock", [0, 1], WAIT_FIRST.replace("s.synchronize()", "in_thread(s.synchronize)")),
    "cycle_once_a_helper_thread_ends": Case(2, "deadlock", [0, 1], WAIT_FIRST.replace("s.synchronize()", "in_thread(lambda: time.sleep(1)); s.synchronize()")),
    "cycle_unproved_with_an_idle_thread": Case(
        2, "deadlock", [0, 1], WAIT_FIRST.replace("s.synchronize()", "in_thread(threading.Event().wait, daemon=True); s.synchronize()"),
        "timed out after 1 s.*not\\s+proved", options=SHORT,
    ),
    "cycle_with_bystanders": Case(8, "deadlock", [0, 1], """
        if rank < 2:
            other = dev.open_notify(keys[1 - rank][1])
            if not BUG: s.record(other)
            s.wait(ack)  # HERE
            if BUG: s.record(other)  # HERE
        s.synchronize(); emu.barrier()
    """, "held up: ranks 2-7"),
    "cycle_through_an_event": Case(2, "deadlock", [0, 1], """
        other, event = dev.stream(), dev.event("copied")
        s.wait(mine)  # HERE
        s.record(event)
        if BUG: other.wait(event)  # HERE
        other.record(right)
        dev.synchronize()
    """, "waits on event 'copied'"),
    "own_record_behind_own_wait": Case(4, "deadlock", [0, 1, 2, 3], """
        local = dev.notify()
        s.wait(local)  # HERE
        (s if BUG else dev.stream()).record(local)  # HERE
        dev.synchronize()
    """, "each wait for itself"),
    "nobody_can_record_while_others_are_busy": Case(3, "deadlock", [1], """
        if rank == 1:
            local = dev.notify("local")
            if not BUG: s.record(local)
            s.wait(local)  # HERE
            s.synchronize()
        elif BUG: time.sleep(1000)
    """, "nobody is left to record it.*never exported"),
    "chain_with_a_record_omitted": Case(8, "deadlock", [3], """
        if rank: s.wait(mine)  # HERE
        if rank < size - 1 and not (BUG and rank == 3): s.record(right)
        s.synchronize(); emu.barrier()
    """, "rank 4's notify: 1 wait, 0 records; only rank 3 imported it"),
    "ring_with_a_record_omitted": Case(64, "deadlock", [40], """
        if rank: s.wait(mine)  # HERE
        if not (BUG and rank == 40): s.record(right)
        if rank == 0: s.wait(mine); s.record(right_ack)
        if rank: s.wait(ack)
        if 0 < rank < size - 1: s.record(right_ack)
        s.synchronize()
    """),
    "wrong_notify_recorded": Case(3, "deadlock", [2], """
        s.record(right_ack if BUG and rank == 2 else right)
        s.wait(mine)  # HERE
        s.synchronize(); emu.barrier()
    """),
    "barrier_before_the_record": Case(2, "deadlock", [0], """
        if rank == 0:
            if BUG: emu.barrier()  # HERE
            s.record(right)
            if not BUG: emu.barrier()
        else:
            s.wait(mine); s.synchronize()  # HERE
            emu.barrier()
    """, "rank 1 has not reached it"),
    "record_never_consumed": Case(2, "deadlock", [1], """
        if rank == 0:
            for _ in range(1 + BUG): s.record(right)  # HERE
        s.synchronize(); emu.barrier()
    """, "cannot record notify 'ready', which is still set"),
    "record_in_a_callback_behind_a_stuck_wait": Case(2, "deadlock", [0], """
        if rank == 0:
            gate, side = dev.notify("gate"), dev.stream()
            s.wait(gate)  # HERE
            s.callback(lambda: side.record(right))
            if not BUG: side.record(gate)
        else:
            s.wait(mine); s.synchronize()
        emu.barrier()
    """),
    "record_dropped_after_a_failed_kernel": Case(2, "deadlock", [0], """
        if rank == 0:
            halting = dev.stream(stop_on_failure=True); halting.wait(ack)
            halting.launch(lambda: 1 / (not BUG))  # HERE
            halting.record(right); s.record(ack)
        else:
            s.wait(mine); s.synchronize()
        emu.barrier()
    """, "ZeroDivisionError.*Mend that first"),
    "second_record_omitted_beside_a_rank_that_is_done": Case(3, "deadlock", [1, 2], """
        root = dev.open_notify(keys[0][0])
        if rank == 0: s.wait(mine); s.record(right); s.wait(mine); s.record(right_ack)  # HERE
        if rank == 1: s.record(root); s.wait(mine); BUG or s.record(root); s.wait(ack)
        s.synchronize()
    """, "rank 1 last recorded it"),
    "host_timeout_not_handled": Case(2, "rank-failed", [1], """
        if rank == 0: time.sleep(1000 * BUG); s.record(right)
        if rank == 1: s.wait(mine)  # HERE
        s.synchronize(timeout=0.5 if BUG else 80)  # HERE
    """, "timed out after 0.5 s.*only rank 0 imported it", 1),
    "late_callback": Case(2, "slow-rank", [0], """
        if rank == 0:
            s.sleep(1000 * BUG)  # HERE
            s.callback(lambda: s.record(right))
        else:
            s.wait(mine); s.synchronize()
        emu.barrier()
    """, "is running sleep", options=SHORT),
    "one_loop_short_2": Case(2, "rank-exited", [1], TOKEN, "3 waits, 2 records.*after 4 tasks"),
    "one_loop_short_64": Case(64, "rank-exited", [1], TOKEN, "ranks 0, 3-63 +behind them"),
    "exit_before_a_barrier_while_others_are_busy": Case(4, "rank-exited", [2], """
        if BUG and rank == 2: sys.exit()
        if BUG and rank == 3: time.sleep(1000)
        emu.exchange(rank)  # HERE
    """),
    "only_allowed_recorder_exits_while_others_are_busy": Case(4, "rank-exited", [0], """
        if BUG and rank > 1: time.sleep(1000)
        if not (BUG and rank == 0): s.record(right)
        if rank: s.wait(mine)  # HERE
        s.synchronize()
    """, arguments=("allow",)),
    "os_exit_with_an_event_record_queued": Case(2, "rank-exited", [0], """
        own = dev.event(); event = dev.open_event(emu.exchange(own.export())[0])
        if rank == 0: s.sleep(1000 * BUG); s.record(event)
        emu.barrier()
        if rank == 0 and BUG: os._exit(0)
        event.synchronize()  # HERE
    """),
    "raises": Case(8, "rank-failed", [0], late("raise ValueError('no data')"), "rank 0 raised ValueError: no data.*held up: ranks 1-7", 1),
    "exits_with_a_status": Case(3, "rank-failed", [0], late("sys.exit(7)"), "status 7", 7),
    "segfaults": Case(4, "rank-failed", [0], late("import ctypes; ctypes.string_at(0)"), "SIGSEGV", 139),
    "is_killed": Case(4, "rank-failed", [0], late("os.kill(os.getpid(), 9)").replace("  # HERE", "").rstrip() + "  # HERE", "SIGKILL", 137),
    "kernel_raises": Case(2, "rank-failed", [0], late("s.launch(lambda: 1 / 0); s.synchronize()"), "ZeroDivisionError", 1),
    "all_raise_alike": Case(4, "rank-failed", [0, 1, 2, 3], "assert not BUG, rank  # HERE", "ranks 0-3 raised AssertionError", 1),
    "enqueues_from_a_thread_with_no_device": Case(2, "rank-failed", [1], """
        from concurrent.futures import ThreadPoolExecutor
        def work():
            if not BUG: emu.device()
            s.sleep(0)  # HERE
        if rank == 1: ThreadPoolExecutor().submit(work).result()
    """, "this thread has no device, but stream 0 is on device 1", 1),
    "imports_a_freed_buffer": Case(2, "rank-failed", [1], """
        x = dev.zeros(1); key = emu.exchange(x.export())[0]
        if BUG: x.free()
        emu.barrier()
        if rank == 1: dev.open_memory(key)  # HERE
        emu.barrier()
    """, "rank 0 has freed the memory", 1),
    "still_preparing": Case(8, "slow-rank", [0], late("while True: np.ones(999).sum()"), "no deadlock.*--notify-timeout", options=SHORT),
    "blocked_on_a_pipe": Case(3, "slow-rank", [0], late("os.read(os.pipe()[0], 1)"), "blocked outside the emulator", options=SHORT),
    "holds_the_gil_in_c": Case(3, "slow-rank", [0], late("import re; re.match('(a+)+b', 'a' * 99)"), "C code that holds the GIL", options=SHORT),
    "stopped": Case(3, "slow-rank", [0], late("os.kill(os.getpid(), signal.SIGSTOP)").replace("  # HERE", "").rstrip() + "  # HERE", "is stopped", options=SHORT),
    "kernel_never_returns": Case(2, "slow-rank", [0], late("s.launch(threading.Event().wait)"), "is running kernel 'wait'", options=SHORT),
    "late_at_the_far_end_of_a_chain": Case(16, "slow-rank", [0], """
        if rank == 0 and BUG: time.sleep(1000)  # HERE
        if rank: s.wait(mine, timeout=1 if BUG and rank == size - 1 else 80)
        if rank < size - 1: s.record(right)
        s.synchronize()
    """, r"held up: ranks 1-15.*raise\s+the\s+timeout="),
    "late_helper_thread": Case(2, "slow-rank", [0], """
        def helper():
            time.sleep(1000 if BUG and rank == 0 else 0.7)  # HERE
            dev.stream().record(right)
        in_thread(helper, name="feeder", daemon=BUG)
        s.wait(mine); s.synchronize(); emu.barrier()
    """, "thread 'feeder'", options=("--notify-timeout", 3)),
    "job_timeout": Case(4, "slow-rank", [0], late("time.sleep(1000)"), "--timeout 4 s", 124, ("--timeout", 4)),
    "late_for_a_communicator": Case(4, "slow-rank", [2], """
        if BUG: os.environ["HCCL_CONNECT_TIMEOUT"] = "1"
        if BUG and rank == 2: time.sleep(1000)  # HERE
        emu.world()  # HERE
    """, r"\(EI0015\).*arrived: ranks 0, 1, 3; not arrived: rank 2.*HCCL_CONNECT_TIMEOUT"),
    "late_with_root_info": Case(3, "slow-rank", [0], """
        info = emu.exchange(emu.Communicator.root_info())[0]
        if BUG: os.environ["HCCL_CONNECT_TIMEOUT"] = "1"
        if BUG and rank == 0: time.sleep(1000)  # HERE
        emu.Communicator.from_root_info(info, rank, size)  # HERE
    """, "EI0015"),
    "late_for_a_collective": Case(4, "slow-rank", [3], """
        comm, x = emu.world(exec_timeout=1 if BUG else 80), dev.zeros(8)
        if BUG and rank == 3: time.sleep(1000)  # HERE
        for _ in range(9): comm.all_reduce(x, x)  # HERE
        dev.synchronize()
    """, "not there yet: rank 3.*HCCL_EXEC_TIMEOUT"),
    "one_collective_short": Case(8, "rank-exited", [5], """
        comm, x = emu.world(algorithm="ring"), dev.zeros(8)
        for _ in range(3 - (BUG and rank == 5)): comm.all_reduce(x, x)  # HERE
        comm.destroy()
    """, "all_reduce, call 3 on communicator 'world'.*destroyed on rank 5"),
    "exit_before_a_schedules_first_call": Case(2, "rank-exited", [0], """
        comm, x = emu.world(algorithm="ring"), dev.zeros(8)
        if BUG and rank == 0: comm.destroy(); sys.exit()
        while BUG and os.path.exists(f"/proc/{pids[0]}"): time.sleep(0.01)
        comm.all_reduce(x, x)  # HERE
    """),
    "collective_skipped": Case(64, "deadlock", [9], """
        comm, x = emu.world(), dev.zeros(8)
        for step in range(20):
            if not (BUG and rank == 9 and step == 19): comm.all_reduce(x, x)  # HERE
            dev.synchronize()
        emu.barrier()  # HERE
    """, "but rank 9 has not made that call: it is blocked at prog.py:19"),
    "other_collective_after_a_warm_up": Case(4, "collective-mismatch", [1], """
        comm, x, y = emu.world(), dev.zeros(8), dev.zeros(8)
        for _ in range(9): comm.all_reduce(x, y); dev.synchronize()
        if BUG and rank == 1: comm.all_gather(x[:2], y)  # HERE
        else: comm.all_to_all(x, y)  # HERE
        dev.synchronize()
    """, r"call 10 .* all_gather on rank 1, but all_to_all on ranks 0, 2, 3.*call 9, all_reduce at prog.py:16"),
    "counts_differ_in_a_tie": Case(2, "collective-mismatch", [0, 1], """
        comm, x = emu.world(algorithm="ring"), dev.zeros(1024)
        for part in (x, x[:1000] if BUG and rank else x): comm.all_reduce(part, part)  # HERE
        dev.synchronize()
    """, r"count is 1024 on rank 0, but 1000 on rank 1 \(EI0005\).*only\s+the\s+first\s+call"),
    "roots_differ_in_a_sub_communicator": Case(5, "collective-mismatch", [3], """
        comm = emu.world()
        if rank > 1: comm.split([4, 3, 2]).broadcast(dev.zeros(4), root=int(BUG and rank == 3))  # HERE
    """, "root is 1 on rank 3, but 0 on ranks 2, 4"),
    "ops_differ": Case(3, "collective-mismatch", [0], "x = dev.zeros(4); emu.world().all_reduce(x, x, 'max' if BUG and not rank else 'sum')  # HERE", "op is max"),
    "dtypes_differ": Case(3, "collective-mismatch", [2], "emu.world().broadcast(dev.zeros(4, 'i4' if BUG and rank == 2 else 'f4'))  # HERE", "dtype is int32"),
    "v_counts_differ": Case(3, "collective-mismatch", [1], """
        emu.world().all_gather_v(dev.zeros(2), dev.zeros(9), [2, 2, 2 + (BUG and rank == 1)])  # HERE
    """, r"counts\[2\] is 3 on rank 1"),
    "pairwise_counts_differ": Case(3, "collective-mismatch", [0, 2], """
        emu.world().all_to_all_v(dev.zeros(9), dev.zeros(9), [1, 1, 1 + (BUG and rank == 0)], [1, 1, 1])  # HERE
    """, r"rank 0 has send_counts\[2\] = 2, but rank 2 has recv_counts\[0\] = 1"),
    "send_and_recv_differ": Case(2, "collective-mismatch", [0, 1], """
        comm = emu.world()
        if rank: comm.send(dev.zeros(4), 0)  # HERE
        else: comm.recv(dev.zeros(4 + BUG), 1)  # HERE
    """, "rank 1 sends 4 float32, but rank 0 receives 5 float32"),
    "both_send_first": Case(2, "deadlock", [0, 1], """
        comm, x, y = emu.world(), dev.zeros(4), dev.zeros(4)
        if rank and not BUG: comm.recv(y, 1 - rank)
        comm.send(x, 1 - rank)  # HERE
        if BUG or not rank: comm.recv(y, 1 - rank)  # HERE
    """, r"queued behind it: recv from rank 1.*batch_send_recv"),
    "communicators_in_opposite_orders": Case(3, "deadlock", [1, 2], """
        world, x = emu.world(), dev.zeros(4)
        if rank:
            a, b = world.split([1, 2], name="A"), world.split([1, 2], name="B")
            for comm in (b, a) if BUG and rank == 2 else (a, b): comm.all_reduce(x, x)  # HERE
    """, r"'A' has ranks 1, 2.*'B' has ranks 1, 2.*same\s+order"),
    "two_ranks_on_one_device": Case(3, "rank-failed", [0, 1, 2], """
        emu.device(0 if BUG and rank == 2 else rank)
        emu.world()  # HERE
    """, r"rank 0 +pid \d+ .* device 0 +<- clash\n +rank 1 +pid \d+ .* device 1\n +rank 2 .* device 0 +<- clash", 1),
    "reused_without_acknowledgement": Case(2, "lost-signal", [0], """
        for round in range(2):
            if rank == 0:
                s.record(right)  # HERE
                if not BUG: s.wait(ack)
        if BUG: time.sleep(0.5 * rank)
        for round in range(2 * rank):
            s.wait(mine)
            if not BUG: s.record(right_ack)
        s.synchronize()
    """, "on hardware the two would merge", 0),
    "merged_on_hardware": Case(2, "lost-signal", [0], """
        if rank == 0:
            s.record(right)  # HERE
            s.record(right if BUG else right_ack)  # HERE
        s.synchronize(); emu.barrier()
        if rank == 1: s.wait(mine); s.wait(mine if BUG else ack)
    """, "the two merged.*rank 0 exited.*1 merged", options=("--notify-mode", "hardware")),
}  # fmt: skip


def launch(program, case, *options, bug):
    path = program(RING + textwrap.dedent(case.source))
    report = path.with_name("report.json")
    done = run(EMURUN, "-n", case.ranks, "--report", report, *options, path, *case.arguments, *["bug"] * bug)
    return done, json.loads(report.read_text()), path


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_named(program, name):
    case = CASES[name]
    # No default timeout can fire, so a finding that needs no SHORT one was proved.
    done, report, path = launch(program, case, "--notify-timeout", "inf", *case.options, bug=True)
    first = report["findings"][0]
    assert (done.returncode, first["kind"], first["culprits"]) == (case.status, case.kind, case.culprits), done.stderr
    marked = {number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# HERE")}
    assert marked and marked <= {site["line"] for site in first["sites"] if site["file"] == str(path)}, done.stderr
    assert re.search(case.says, done.stderr, re.DOTALL), done.stderr
    assert not set(first["culprits"]) & set(first["victims"])
    assert len([finding for finding in report["findings"] if finding["severity"] == "error"]) == (case.status != 0)


@pytest.mark.parametrize("name", CASES)
def test_the_clean_twin_is_left_alone(program, name):
    done, report, _ = launch(program, CASES[name], bug=False)
    assert (done.returncode, done.stderr, report) == (0, "", {"version": 1, "findings": []})
