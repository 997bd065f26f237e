"""Each test runs a real pytest in a process of its own."""

import os
import re
import signal
import sys
import textwrap
from xml.etree import ElementTree

import pytest
from support import ROOT, is_gone, names_of, run, started, until


@pytest.fixture
def suite(pytester):
    def run_suite(source, *arguments):
        pytester.makepyfile(test_it="import emu, os, pytest, sys, time\n" + textwrap.dedent(source))
        return pytester.runpytest_subprocess(*map(str, arguments), timeout=200)

    return run_suite


def test_a_suite_that_does_not_use_it_loads_next_to_nothing(suite):
    suite("""
        def test_light():
            assert sorted(name for name in sys.modules if name.split(".")[0] in ("emu", "numpy", "posix_ipc")) == [
                "emu", "emu.testing", "emu.testing.plugin"]
    """, "-p", "no:hypothesispytest").assert_outcomes(passed=1)  # fmt: skip


FAILURES = """
    @pytest.mark.ranks(3)
    def test_assert():
        print(f"hello from {emu.rank()}")
        emu.barrier()
        values = [1, emu.rank()]
        assert values != [1, 2]
        emu.barrier()

    @pytest.mark.ranks(2)
    def test_segfault():
        if emu.rank(): __import__("ctypes").string_at(0)
        emu.barrier()

    @pytest.mark.ranks(2)
    def test_deadlock():
        dev = emu.device(); dev.stream().wait(dev.notify("never"))

    @pytest.mark.ranks(2, timeout=2)
    def test_timeout():
        time.sleep(1000 * emu.rank())
        emu.barrier()

    @pytest.mark.ranks(2)
    def test_task_error():
        emu.device().stream().launch(lambda: 1 / emu.rank())

    @pytest.mark.ranks(1)
    def test_leaves_early():
        os._exit(0)

    @pytest.mark.ranks([2, 5])
    def test_passes():
        assert len(set(emu.exchange(os.getpid()))) == emu.world_size() in (2, 5)
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_each_failure_fails_its_own_test_and_says_why(suite, pytester, workers):
    suite(FAILURES, "-n", workers, "--junitxml=out.xml", "-o", "junit_logging=all").assert_outcomes(passed=2, failed=6)
    cases = {
        case.get("name"): "".join(case.itertext())
        for case in ElementTree.parse(pytester.path / "out.xml").iter("testcase")
    }
    assert {"test_passes[2ranks]", "test_passes[5ranks]"} <= cases.keys()
    for name, pattern in {
        "test_assert": r"2 raised AssertionError.*- rank 2 -.*E +assert \[1, 2\] != \[1, 2\].*from 0.*from 2",
        "test_segfault": r"rank 1 was killed by SIGSEGV.*test_it.py:13",
        "test_deadlock": r"deadlock.*notify 'never'",
        "test_timeout": r"within its timeout of 2 s; rank 1 is alive.*time.sleep\(1000",
        "test_task_error": r"rank 0 raised .*ZeroDivisionError",
        "test_leaves_early": "rank 0 exited before the test had finished",
    }.items():
        assert re.search(pattern, cases[name], re.DOTALL), cases[name]


def test_selection_and_stopping(suite):
    suite(FAILURES, "-k", "assert or passes or deadlock", "-x").assert_outcomes(failed=1, deselected=4)
    result = suite(FAILURES, "--lf")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*Captured stdout (rank 1) call*", "hello from 1"])


def test_fixtures_run_in_the_ranks_and_nothing_is_pickled(suite, pytester):
    pytester.makeconftest("""
        import pytest, threading
        @pytest.fixture(scope="session")
        def lock(): return threading.Lock()
    """)
    result = suite("""
        import logging, unittest, warnings
        @pytest.fixture
        def marked():
            yield emu.rank()
            with open("torn_down", "a") as file: file.write("x")

        @pytest.mark.ranks(3)
        class TestInAClass:
            def setup_method(self): self.pid = os.getpid()

            @pytest.mark.parametrize("scale", [lambda x: x, lambda x: 2 * x])
            def test_it(self, scale, lock, marked, tmp_path, tmp_path_factory, capsys, emu_device, record_property):
                assert (self.pid, marked, emu_device.id) == (os.getpid(), emu.rank(), emu.rank())
                (tmp_path / str(marked)).touch(exist_ok=False)
                assert len(set(emu.exchange(tmp_path_factory.mktemp("own")))) == 3
                assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]
                print(scale(1)); assert capsys.readouterr().out in ("1\\n", "2\\n")
                warnings.warn("careful", DeprecationWarning)

        @pytest.mark.ranks([1, 2])
        class Old(unittest.TestCase):
            def setUp(self): self.rank = emu.rank()
            def test_fails_with_two(self):
                logging.warning("logged on %d", self.rank)
                self.assertEqual(self.rank, 0)

        @pytest.mark.ranks(2, expect="deadlock")
        def test_torn_down_after_a_hang(marked):
            dev = emu.device(); dev.stream().wait(dev.notify())
    """)
    result.assert_outcomes(passed=3, failed=1, warnings=2)
    result.stdout.fnmatch_lines(
        ["*AssertionError: 1 != 0*", "*Captured log call (rank 1)*", "*logged on 1*", "*DeprecationWarning: careful*"]
    )
    assert (pytester.path / "torn_down").read_text() == "x" * 8


def test_skip_xfail_and_expect(suite):
    result = suite("""
        def hang(): dev = emu.device(); dev.stream().wait(dev.notify())
        pytestmark = pytest.mark.ranks(2)

        @pytest.mark.skip
        def test_skipped_by_mark(): assert False
        def test_skipped_on_one_rank():
            if emu.rank(): pytest.skip("not today")
            emu.barrier()
        @pytest.mark.xfail(strict=True, raises=KeyError)
        def test_xfailed_on_one_rank(): {0: 0}[emu.rank()]; emu.barrier()
        @pytest.mark.xfail(raises=KeyError)
        def test_failed_otherwise(): 1 / 0
        @pytest.mark.xfail(strict=True)
        def test_failed_by_passing(): pass
        @pytest.mark.xfail
        def test_xfailed_by_hanging(): hang()
        @pytest.mark.ranks(2, expect="deadlock")
        def test_passed_as_expected(): hang()
        @pytest.mark.ranks(2, expect="deadlock")
        def test_failed_without_the_finding(): pass
        @pytest.mark.ranks(2, expect="deadlock")
        def test_failed_with_another(): assert emu.rank()
        @pytest.mark.ranks(2, expect="hang")
        def test_failed_for_a_bad_kind(): pass
        @pytest.mark.ranks(0)
        def test_failed_for_a_bad_size(): pass
        @pytest.mark.ranks(2, time=1)
        def test_failed_for_a_bad_option(): pass
        @pytest.mark.ranks(2, faults=["kill:nth=9"])
        def test_failed_as_its_fault_never_fired(): pass
        def test_failed_by_a_crash_beside_a_skip(): os.abort() if emu.rank() else pytest.skip()
        def test_failed_in_a_late_thread(): __import__("threading").Timer(0.2, os.abort).start()
        def test_failed_by_passing_a_late_mark(request): request.applymarker(pytest.mark.xfail(strict=True))
        @pytest.fixture
        def bad_teardown(): yield; emu.device().stream().launch(lambda: 1 / 0)
        def test_failed_in_a_task_of_the_teardown(bad_teardown): pass
        @pytest.mark.ranks(1, expect="lost-signal")
        def test_failed_with_more_than_expected():
            s, n = emu.device().stream(), emu.device().notify(); s.record(n); s.record(n)
        class TestSub(__import__("unittest").TestCase):
            def test_failed_in_a_subtest(self):
                with self.subTest(): self.assertEqual(emu.rank(), 0)
    """, "-v", "-rs")  # fmt: skip
    outcomes = re.findall(r"^test_it.py::(?:TestSub::)?test_([a-z]+)_\w+ ([A-Z]+) ", result.stdout.str(), re.MULTILINE)
    assert len(outcomes) == 19 and all(wanted.upper().startswith(got) for wanted, got in outcomes), outcomes
    for text in (
        "not today",
        "but got none",
        "but got rank-failed",
        "not 'hang'",
        "from 1 to 1024",
        "'kill:nth=9' never fired",
    ):
        assert text in result.stdout.str()


def test_emu_device_is_isolated_and_diagnosed_also_under_xdist(suite):
    suite("""
        import threading
        @pytest.mark.parametrize("turn", range(3))
        def test_fresh(emu_device, turn):
            assert emu.device() is emu_device and (emu.rank(), emu.world_size()) == (0, 1)
            s, notifies = emu_device.stream(), [emu_device.notify() for _ in range(1000)]
            assert (s.id, notifies[0].id, len([t for t in threading.enumerate() if t.name == "stream 0"])) == (0, 0, 1)
            s.wait(notifies[0], timeout=1000)
            with pytest.raises(emu.EmuError, match="deadlock"): s.synchronize()
        def test_error_left_behind(emu_device):
            emu_device.stream().launch(lambda: 1 / 0)
    """, "-n", 1).assert_outcomes(passed=4, errors=1)  # fmt: skip


def test_seeds_expose_a_missing_wait_and_say_how_to_rerun(suite, pytester):
    result = suite("""
        @pytest.mark.ranks(1)
        def test_racy():
            dev = emu.device(); s, x = dev.stream(), dev.zeros(1)
            s.launch(lambda out: out.fill(1), writes=[x])
            emu.device().stream().synchronize()
            assert x.numpy()[0] == 1
        def test_alone(emu_device): pass
    """, "--emu-seeds", 3)  # fmt: skip
    result.assert_outcomes(passed=3, failed=1)
    command = re.search(r"To rerun it: pytest (.*)", result.stdout.str())[1]
    assert command == "--emu-seed 0 test_it.py::test_racy"
    pytester.runpytest_subprocess(*command.split()).assert_outcomes(failed=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_coverage_counts_the_ranks_lines(suite, pytester, workers):
    pytester.makepyfile(
        lib="def pick(rank):\n    if rank:\n        return 'a'\n    return 'b'\ndef unused():\n    return 1"
    )
    result = suite("""
        from lib import pick
        @pytest.mark.ranks(2)
        def test_it(): assert pick(emu.rank())
    """, "--cov=lib", "--cov-branch", "--cov-report=term-missing", "-n", workers)  # fmt: skip
    result.assert_outcomes(passed=1, warnings=0)
    result.stdout.re_match_lines([r"lib.py +6 +1 +2 +0 +88% +6$"])
    assert [path.name for path in pytester.path.glob(".coverage*")] == [".coverage"]


def test_a_module_that_starts_a_thread_is_never_forked(suite):
    result = suite("""
        import threading
        helper = threading.Thread(target=threading.Event().wait, daemon=True); helper.start()
        @pytest.mark.ranks(2)
        def test_it():
            print("only this")
            assert helper.is_alive() and emu.exchange(emu.rank()) == [0, 1]
    """, "-rP")  # fmt: skip
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*Captured stdout (rank 1) call*", "only this"], consecutive=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_pytest(pytester, number):
    pytester.makepyfile("""
        import emu, os, pytest, time
        @pytest.mark.ranks(2)
        def test_it():
            print("\\nrunning", os.environ["EMU_JOB"], os.getppid(), *emu.exchange(os.getpid())); time.sleep(1000)
    """)
    with started(
        sys.executable,
        "-m",
        "pytest",
        "-s",
        env={"PYTHONUNBUFFERED": "1"},
        preexec_fn=lambda: signal.signal(2, signal.SIG_DFL),
    ) as process:
        _, job, *pids = next(line for line in process.stdout if line.startswith("running")).split()
        os.kill(process.pid, number)
        until(lambda: all(is_gone(int(pid)) for pid in pids) and not names_of(job))


def test_the_example_suite_passes(tmp_path):
    done = run(
        sys.executable,
        "-m",
        "pytest",
        ROOT / "examples/testing",
        "--emu-seeds",
        2,
        "-p",
        "no:cacheprovider",
        cwd=tmp_path,
    )
    assert done.returncode == 0 and "11 passed" in done.stdout, done.stdout
