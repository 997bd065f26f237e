"""Diagnosis around the edges: without a launcher, across jobs, and after a timeout that the program handles."""

import contextlib
import json
import signal
import sys
import uuid

import pytest
from support import EMU, EMURUN, ROOT, run, started, until

HANGS = ROOT / "examples/hangs"


@contextlib.contextmanager
def by_hand(size, *argv):
    """With the variables that Open MPI's mpirun sets."""
    job = {"PMIX_NAMESPACE": str(uuid.uuid4()), "OMPI_COMM_WORLD_SIZE": str(size), "EMU_NOTIFY_TIMEOUT": "inf"}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started(sys.executable, *argv, env={**job, "OMPI_COMM_WORLD_RANK": str(rank)}))
            for rank in range(size)
        ]


def test_a_lone_script_gets_the_diagnosis_in_its_exception_and_can_go_on(program):
    path = program("""
        dev = emu.device(); s, n = dev.stream(), dev.notify("never")
        s.wait(n, timeout=math.inf)
        try: s.synchronize()
        except emu.EmuError as error:
            (finding,) = error.findings
            print(error.code, finding["kind"], finding["sites"][0]["line"], "s.wait(n, timeout=math.inf)" in str(error))
        s.record(n); s.wait(n); s.synchronize()
    """)
    done = run(sys.executable, path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "107020 deadlock 3 True\n", "")


@pytest.mark.parametrize(
    ("example", "statuses", "message"),
    [
        ("wait_first.py", [1, 1, 1], "ranks 0-2 wait for each other"),
        ("short_loop.py", [1, 0, 1], "rank 1 exited while rank 2"),
    ],
)
def test_ranks_without_a_launcher_all_get_it(example, statuses, message):
    with by_hand(3, HANGS / example) as ranks:
        assert [message in rank.communicate()[1] for rank in ranks] == list(map(bool, statuses))
        assert [rank.returncode for rank in ranks] == statuses


@pytest.mark.parametrize(
    ("how", "message"), [("1 / 0", "rank 1 raised ZeroDivisionError"), ("os.abort()", "rank 1 was killed, crashed")]
)
def test_without_a_launcher_a_failure_reaches_the_peers(program, how, message):
    with by_hand(2, program(f"emu.barrier()\nif emu.rank(): {how}\nemu.barrier()")) as ranks:
        assert message in ranks[0].communicate()[1]


def test_without_a_launcher_warnings_are_printed_at_exit():
    with by_hand(2, HANGS / "no_ack.py") as ranks:
        assert "emu: warning: rank 0 recorded notify 'full'" in ranks[0].communicate()[1]
        assert [rank.wait() for rank in ranks] == [0, 0]


@pytest.mark.parametrize("starter", [[sys.executable], [EMURUN, "-n", 2]], ids=["alone", "emurun"])
def test_a_wait_for_another_program_is_never_proved_stuck(program, starter):
    path = program("""
        dev = emu.device(); s, n = dev.stream(), dev.notify()
        if emu.rank() == 0:
            print(n.export(), flush=True)
            s.wait(n, timeout=1.5); s.synchronize()
        emu.barrier()
    """)
    assert "timed out after 1.5 s" in run(*starter, path).stderr


def test_a_timeout_that_the_program_handles_is_a_warning(program, tmp_path):
    path = program("""
        dev = emu.device(); s, n = dev.stream(), dev.notify()
        keys = emu.exchange(n.export())
        if emu.rank() == 0:
            for _ in range(50): s.wait(n, timeout=0.5)
            try: s.synchronize()
            except emu.EmuError as error: print(error.code, error.findings[0]["kind"], s.query())
            s.destroy(force=True); open(sys.argv[1], "w")
        while not os.path.exists(sys.argv[1]): time.sleep(0.01)
    """)
    done = run(EMURUN, "-n", 2, "--report", tmp_path / "r.json", path, tmp_path / "handled")
    assert (done.returncode, done.stdout) == (0, "107020 slow-rank False\n")
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert (finding["severity"], finding["culprits"]) == ("warning", [1])


def test_a_timeout_that_nobody_synchronizes_is_shown_while_the_job_goes_on(program):
    path = program("""
        dev = emu.device(); n = dev.notify()
        emu.exchange(n.export())
        if emu.rank() == 0: dev.stream().wait(n, timeout=0.2); emu.barrier()
        time.sleep(1000)
    """)
    with started(EMURUN, "-n", 2, path) as launcher:
        assert "warning: a wait timed out after 0.2 s; rank 1 is alive" in launcher.stderr.readline()
        launcher.terminate()
        launcher.communicate()


def test_ctrl_c_diagnoses_before_it_kills(program):
    path = program("""
        emu.barrier()
        if emu.rank() == 2: input_is_slow = os.read(os.pipe()[0], 1)
        emu.barrier()
    """)
    with started(EMURUN, "-n", 4, path) as launcher:
        until(lambda: "ranks 0, 1, 3;" in run(EMU, "status", launcher.pid).stdout)
        launcher.send_signal(signal.SIGINT)
        report = launcher.communicate()[1]
    assert launcher.returncode == 130 and "Traceback" not in report
    assert report.startswith("emurun: interrupted; rank 2 is alive") and "prog.py:3   if emu.rank() == 2" in report


def test_counting_threads_is_safe_while_garbage_holds_thread_locals(program):
    path = program("""
        import gc
        from emu.hang.stacks import current_frames
        def look(depth): return look(depth - 1) if depth else current_frames().clear()
        for _ in range(8): threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
        for step in range(3000):
            gc.set_threshold(1 + step % 9)
            cycle = threading.local(); cycle.me = [cycle]; del cycle
            look(step % 3)
    """)
    assert run(sys.executable, path).returncode == 0
