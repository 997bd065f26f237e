"""What cannot be proved is said after a while, and the job goes on."""

import json
import sys

import pytest
from support import EMURUN, run, started

LATE = """
    def load():
        sys.stdin.readline()
    for step in range(3):
        if emu.rank() == 0:
            load() if step == 0 else time.sleep(0.5)
        emu.barrier()
"""


def read_until(stream, text):
    lines = []
    for line in stream:
        lines.append(line)
        if text in line:
            return "".join(lines)
    pytest.fail("".join(lines))


def test_a_stall_is_said_once_and_taken_back_and_changes_no_result(program, tmp_path):
    options = ["--stall-after", 0.3, "--check", "--report", tmp_path / "r.json"]
    with started(EMURUN, "-n", 3, *options, program(LATE)) as job:
        notice = read_until(job.stderr, "No deadlock is proved")
        assert "rank 0 is alive but late" in notice and "prog.py:3 in load" in notice and "from prog.py:6" in notice
        assert "probably at fault: rank 0; held up: ranks 1, 2" in notice
        job.stdin.write("\n")
        job.stdin.close()
        (last_line,) = job.stderr.read().splitlines()
        assert last_line.startswith("emurun: the job moves again, after ") and job.wait() == 0
    assert json.loads((tmp_path / "r.json").read_text())["findings"] == []


def test_a_host_that_polls_is_told_without_emurun(program):
    path = program("""
        dev = emu.device(); s, notify, event = dev.stream(), dev.notify("data"), dev.event()
        s.wait(notify); s.record(event)
        while not event.query():
            time.sleep(0.01)
    """)
    with started(sys.executable, path, env={"EMU_STALL_AFTER": "0.3"}) as job:
        notice = read_until(job.stderr, "No deadlock is proved")
        assert notice.startswith("emu: stall for") and "waits on notify 'data'" in notice and job.poll() is None


def test_an_option_makes_a_stall_end_the_job(program, tmp_path):
    path = program("""
        threading.Thread(target=lambda: time.sleep(999), name="watchdog", daemon=True).start()
        world = emu.world()
        if emu.rank() != 2:
            world.barrier(); emu.device().synchronize()
        emu.barrier()
    """)
    done = run(EMURUN, "-n", 3, "--stall-after", 0.5, "--fail-on-stall", "--report", tmp_path / "r.json", path)
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert (done.returncode, finding["kind"], finding["severity"], finding["culprits"]) == (3, "stall", "error", [2])
    assert "such as thread 'watchdog'" in finding["fix"]


@pytest.mark.parametrize("seconds", ["0.3", "off"])
def test_a_stream_that_gets_through_its_tasks_is_no_stall(program, seconds):
    path = program("s = emu.device().stream(); [s.sleep(0.02) for _ in range(40)]; s.synchronize()")
    assert run(EMURUN, "--stall-after", seconds, path).stderr == ""


def test_a_stall_too_is_traced_to_where_the_ranks_parted(program):
    path = program("""
        def meet():
            emu.world().barrier(); emu.device().synchronize()
        if emu.rank() == 0:
            meet()
        meet()
        time.sleep(999)
    """)
    done = run(EMURUN, "-n", 3, "--stall-after", 0.5, "--fail-on-stall", path)
    assert "rank 0 made a call at prog.py:5 that ranks 1, 2 did not make" in done.stderr


def test_a_wait_that_is_tried_again_and_again_gets_one_notice_however_many_queue_up(program):
    path = program("""
        emu.barrier()
        time.sleep((999, 0, 0.7)[emu.rank()])
        while True:
            try: emu.barrier(timeout=0.15)
            except emu.EmuError: pass
    """)
    stderr = run(EMURUN, "-n", 3, "--stall-after", 0.4, "--timeout", 2.5, path).stderr
    assert stderr.count("stall for") == 1 and "moves again" not in stderr, stderr
