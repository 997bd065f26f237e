import concurrent.futures
import os
import sys

import numpy as np
import pytest
from support import refused, run

import emu


def scaled(factor):
    print(f"rank {emu.rank()} speaks", end="")
    return np.array(emu.exchange(emu.rank())) * factor, os.environ.get("MARK"), os.getcwd()


def test_results_output_and_the_callers_surroundings(capsys, monkeypatch, tmp_path):
    assert emu.run(emu.rank, ranks=2) == [0, 1]
    monkeypatch.setenv("MARK", "later")
    monkeypatch.chdir(tmp_path)
    results = emu.run(scaled, 3, args=[10])
    assert [(values.tolist(), *rest) for values, *rest in results] == [([0, 10, 20], "later", str(tmp_path))] * 3
    assert sorted(capsys.readouterr().out.splitlines()) == [f"rank {rank} speaks" for rank in range(3)]


def test_a_failure_raises_the_report_with_the_ranks_exception_as_its_cause():
    def work():
        {0: 0, 2: 0}[emu.rank()]
        emu.barrier()

    with refused(507000, "rank 1 raised KeyError") as caught:
        emu.run(work, ranks=3)
    assert isinstance(caught.value.__cause__, KeyError)
    assert [(finding["kind"], finding["culprits"]) for finding in caught.value.findings] == [("rank-failed", [1])]
    with refused(107020, "deadlock"):
        emu.run(lambda: emu.device().stream().wait(emu.device().notify()))


def test_threads_run_jobs_at_once():
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda size: emu.run(emu.world_size, size), [1, 2, 3])) == [[1], [2, 2], [3, 3, 3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "from 1 to 1024"),
        ({"seed": -1}, "seed"),
        ({"faults": "kill:rank=1"}, "ranks 0 to 0"),
        ({"args": [(x for x in "")]}, "cannot send"),
    ],
)
def test_bad_arguments(options, message):
    with refused(107000, message):
        emu.run(print, **options)


def test_a_script_needs_no_main_guard_and_gets_its_own_classes_back(program):
    path = program("""
        class Result:
            def __init__(self): self.rank = emu.rank()
        print([(type(each) is Result, each.rank) for each in emu.run(lambda: Result(), ranks=2)])
    """)
    done = run(sys.executable, path)
    assert (done.stdout, done.stderr) == ("[(True, 0), (True, 1)]\n", "")


def test_with_keep_going_a_killed_rank_gives_none():
    def main():
        emu.barrier()
        if emu.rank() == 1:
            os.kill(os.getpid(), 9)
        with pytest.raises(emu.EmuError) as caught:
            emu.barrier()
        return caught.value.findings[0]["kind"]

    assert emu.run(main, 2, keep_going=True) == ["rank-failed", None]
