import collections
import json
import os
import pty

import pytest
from support import EMU, EMURUN, ROOT, run, started


def traced(tmp_path, *argv):
    done = run(EMURUN, "--trace", tmp_path / "trace.json", *argv)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    return done, {phase: [event for event in events if event["ph"] == phase] for phase in "MXsf"}


def test_the_json_report_has_the_documented_shape(tmp_path):
    example = ROOT / "examples/hangs/short_loop.py"
    done = run(EMURUN, "-n", 3, "--report", tmp_path / "r.json", "--report", tmp_path / "r.html", example)
    report = json.loads((tmp_path / "r.json").read_text())
    (finding,) = report["findings"]
    site = finding["sites"][0]
    assert (done.returncode, report["version"]) == (3, 1)
    assert [finding[key] for key in ("kind", "severity", "code", "culprits", "victims")] == [
        "rank-exited",
        "error",
        "EI0002",
        [1],
        [0, 2],
    ]
    assert [site[key] for key in ("rank", "device", "stream", "comm", "file", "what")] == [
        2,
        2,
        0,
        None,
        str(example),
        "waits on notify 'token'",
    ]
    assert site["pid"] > 0 and example.read_text().splitlines()[site["line"] - 1].strip() == "s.wait(token)"
    assert finding["waits_for"] == [[0, 2], [2, 1]]
    page = (tmp_path / "r.html").read_text()
    assert finding["message"] in page and page.count("marker-end") == 2 and "<code>s.wait(token)</code>" in page


@pytest.mark.parametrize("option", ["--report", "--trace"])
def test_a_file_that_cannot_be_written_is_refused_before_the_job_runs(program, tmp_path, option):
    path = program("print('ran')")
    for target, message in (
        (tmp_path / "no/r.json", "no folder"),
        (tmp_path, "is a folder"),
        (path, "overwrite a program"),
    ):
        done = run(EMURUN, option, target, path)
        assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--trace", "./run.sh"], "no report or trace"),
        (["--rank-table", "table.json", "--report", "table.json"], "no report or trace"),
        (["--report", "new.json", "--trace", "./new.json"], "name the same file"),
    ],
)
def test_a_result_never_replaces_an_input_or_another_result(tmp_path, options, message):
    (tmp_path / "run.sh").write_text('exec "$@"')
    run(EMU, "topo", "-n", 2, "--write", tmp_path / "table.json")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    done = run(EMURUN, *options, "echo", "ran", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_earlier_results_are_gone_before_the_ranks_start(tmp_path):
    command = [
        EMURUN,
        "--report",
        "r.json",
        "--report",
        "r.html",
        "--trace",
        "t.json",
        "cat",
        "r.json",
        "r.html",
        "t.json",
    ]
    run(*command[:7], "true", cwd=tmp_path)
    assert all(path.stat().st_size for path in tmp_path.iterdir())
    done = run(*command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("redirection", [">>", ">"])
def test_a_report_to_stdout_follows_what_is_there(tmp_path, redirection):
    run("sh", "-c", f"(echo earlier; {EMURUN} --report /dev/stdout echo hello) {redirection} log", cwd=tmp_path)
    earlier, hello, report = (tmp_path / "log").read_text().split("\n", 2)
    assert (earlier, hello, json.loads(report)["findings"]) == ("earlier", "hello", [])


def test_a_trace_has_every_task_and_an_arrow_from_each_record_to_its_wait(program, tmp_path):
    path = program("""
        dev = emu.device(); s, n, event = dev.stream(), dev.notify("ball"), dev.event()
        other = dev.open_notify(emu.exchange(n.export())[1 - emu.rank()])
        for _ in range(3000):
            if emu.rank(): s.wait(n); s.record(other)
            else: s.record(other); s.wait(n)
        s.record(event)
        side = dev.stream("side"); side.wait(event); side.copy(dev.zeros(4), dev.zeros(4)); side.destroy()
    """)
    done, events = traced(tmp_path, "-n", 2, path)
    assert (done.returncode, done.stderr) == (0, "")
    counts = collections.Counter((event["pid"], event["cat"]) for event in events["X"])
    per_rank = {"notify_record": 3000, "notify_wait": 3000, "record": 1, "wait": 1, "memcpy": 1}
    assert counts == {(rank, kind): count for rank in (0, 1) for kind, count in per_rank.items()}
    names = sorted(
        event["args"]["name"] for event in events["M"] if event["name"] == "thread_name" and event["pid"] == 1
    )
    assert names == ["stream 0 (device 1)", "stream 1 'side' (device 1)"]

    def inside(points, rank, category):
        slices = [event for event in events["X"] if (event["pid"], event["cat"]) == (rank, category)]
        points = sorted((point for point in points if point["tid"] == slices[0]["tid"]), key=lambda point: point["ts"])
        assert all(
            task["ts"] < point["ts"] < task["ts"] + task["dur"] for task, point in zip(slices, points, strict=False)
        )
        return [point["id"] for point in points[:3000]]

    assert len(events["s"]) == len(events["f"]) == 6002
    for rank in (0, 1):
        assert inside(events["s"], rank, "notify_record") == inside(events["f"], 1 - rank, "notify_wait")


def test_a_failed_job_has_a_trace_too(program, tmp_path):
    path = program("""
        dev = emu.device(); s = dev.stream()
        s.sleep(0); s.synchronize(); s.wait(dev.notify()); s.sleep(0); emu.barrier()
        if emu.rank(): os.kill(os.getpid(), 9)
        s.synchronize()
    """)
    done, events = traced(tmp_path, "-n", 2, path)
    tasks = [
        (event["pid"], event["cat"], event["args"].get("unfinished"), event["args"]["line"]) for event in events["X"]
    ]
    assert done.returncode == 137
    assert tasks == [(rank, *task, 3) for rank in (0, 1) for task in (("usleep", None), ("notify_wait", True))]


def test_the_debugged_rank_has_the_terminal_and_nothing_times_out(program):
    path = program("""
        dev = emu.device(); s, n = dev.stream(), dev.notify()
        key = emu.exchange(n.export())[0]
        breakpoint()
        s.record(dev.open_notify(key)) if emu.rank() else s.wait(n, timeout=0.01)
        s.synchronize(); emu.barrier()
    """)
    ours, theirs = pty.openpty()
    with started(EMURUN, "-n", 2, "--debug-rank", 1, "--timeout", 0.01, path, stdin=theirs, stdout=theirs) as launcher:
        os.write(ours, b"p time.sleep(0.5), emu.rank(), sys.stdout.isatty()\ncontinue\n")
        assert (launcher.wait(), launcher.stderr.read()) == (0, "")
        assert b"(None, 1, True)" in os.read(ours, 10_000)
    os.close(ours)
    os.close(theirs)
