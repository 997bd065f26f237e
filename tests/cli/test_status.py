import json

from support import EMU, EMURUN, run, started, until


def test_status_shows_ranks_streams_waits_and_use(program):
    path = program("""
        dev = emu.device(); s, x, n = dev.stream("main"), dev.zeros(1 << 20, "u1"), dev.notify("go")
        keys = emu.exchange(n.export())
        if emu.rank() == 0:
            print(os.environ["EMU_JOB"]); input()
            for key in keys: s.record(dev.open_notify(key))
        s.wait(n, timeout=80); s.sleep(0)
        s.synchronize()
        emu.barrier()
    """)
    with started(EMURUN, "-n", 4, path) as launcher:
        job = launcher.stdout.readline().strip()
        until(
            lambda: (
                "ranks 1-3;" in (text := run(EMU, "status", job).stdout)
                and "waits on notify" in text
                and "waits for" in text
            )
        )
        text = run(EMU, "status").stdout
        assert f"job {job}" in text and "1 MiB of memory, 1 of 1024 notifies" in text
        with started(EMU, "status", job, "--json", "--watch") as watcher:
            (seen,) = json.loads(watcher.stdout.readline())["jobs"]
            launcher.communicate("\n")
            assert json.loads(watcher.communicate()[0].splitlines()[-1]) == {"version": 1, "jobs": []}
    assert launcher.returncode == 0
    first, _, third, _ = seen["ranks"]
    assert (first["host"][0]["line"], first["streams"][0]["what"]) == (5, "is idle")
    assert third["devices"] == [{"device": 2, "bytes": 1 << 20, "notifies": 1}]
    stream = third["streams"][0]
    assert (stream["name"], stream["what"], stream["line"], stream["pending"]) == ("main", "waits on notify 'go'", 7, 2)
    assert (third["host"][0]["what"], third["host"][0]["line"]) == ("waits for stream 0", 8)
    gone = run(EMU, "status", job)
    assert gone.returncode == 2 and "no live job" in gone.stderr
