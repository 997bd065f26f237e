import concurrent.futures
import sys

import pytest
from support import EMURUN, names_of, refused, run

import emu

STARTERS = pytest.mark.parametrize("starter", [[sys.executable], [EMURUN]], ids=["alone", "emurun"])


def test_import_is_lazy_and_every_public_name_resolves():
    assert run(sys.executable, "-c", "import emu, sys; print('numpy' in sys.modules)").stdout == "False\n"
    assert all(getattr(emu, name).__name__ == name for name in emu.__all__)


@pytest.mark.ranks(2)
def test_the_current_device_is_per_thread():
    dev = emu.device()
    s = dev.stream()
    assert dev.id == emu.rank() and emu.device() is dev

    def elsewhere(call):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(call).result()

    assert elsewhere(lambda: (emu.device(5).id, emu.device().id)) == (5, 5) and emu.device() is dev
    for call in (lambda: s.sleep(0), dev.notify):
        with refused(107002, f"this thread has no device, but .* is on device {dev.id}"):
            elsewhere(call)
    with refused(107003, f"this thread is on device 5, but stream 0 is on device {dev.id}"):
        elsewhere(lambda: (emu.device(5), s.sleep(0)))
    elsewhere(s.synchronize)
    with refused(107001, "devices 0 to 7"):
        emu.device(8)


@STARTERS
def test_streams_are_drained_at_exit_after_the_programs_own_exit_functions(program, starter):
    path = program("""
        import atexit
        atexit.register(lambda: s.callback(lambda: print("from atexit")))
        s = emu.device().stream()
        s.sleep(0.05); s.callback(lambda: print(emu.device().notify().export()[:8]))
    """)
    done = run(*starter, path)
    job, last = done.stdout.splitlines()
    assert (done.returncode, last, names_of(job)) == (0, "from atexit", [])


@STARTERS
def test_streams_are_not_drained_after_an_exception(program, starter):
    done = run(
        *starter, program("s = emu.device().stream(); s.sleep(1000); print(emu.device().notify().export()[:8]); 1 / 0")
    )
    assert (done.returncode, names_of(done.stdout.strip())) == (1, [])


@STARTERS
def test_an_error_that_nobody_synchronized_fails_the_rank(program, starter):
    done = run(*starter, program("emu.device().stream().launch(lambda: 1 / 0)"))
    assert done.returncode == 1
    assert "kernel from prog.py:2 failed" in done.stderr and "ZeroDivisionError" in done.stderr


@STARTERS
def test_a_forked_child_cannot_use_the_handles_and_frees_nothing(program, starter):
    path = program("""
        dev = emu.device(); s, x = dev.stream(), dev.array(np.ones(9999))
        if os.fork() == 0:
            for call in (x.numpy, s.synchronize, lambda: s.sleep(0), emu.device, emu.barrier):
                try: call()
                except emu.EmuError as error: print("forked from rank 0" in str(error), flush=True)
            del x
            sys.exit()
        os.wait()
        print(x.numpy().sum(), dev.open_memory(x.export()).size)
    """)
    assert run(*starter, path).stdout == "True\n" * 5 + "9999.0 9999\n"


@STARTERS
def test_an_exception_ends_the_rank_while_another_thread_is_blocked(program, starter):
    path = program("""
        dev = emu.device(); s = dev.stream(); s.wait(dev.notify(), timeout=math.inf)
        threading.Thread(target=s.synchronize).start()
        while not s._engine._sleepers: time.sleep(0.01)
        1 / 0
    """)
    assert run(*starter, path).returncode == 1


def test_a_rank_that_multiprocessing_forked_finishes_its_streams(program):
    path = program("""
        import multiprocessing
        def work(kernel):
            s = emu.device().stream(); s.sleep(0.05); s.launch(kernel)
        for kernel in (lambda: print("ran"), lambda: 1 / 0):
            child = multiprocessing.get_context("fork").Process(target=work, args=(kernel,))
            child.start(); child.join(); print(child.exitcode, flush=True)
    """)
    assert run(sys.executable, path).stdout == "ran\n0\n1\n"


def test_streams_and_locks_survive_interrupts_that_the_program_catches(program):
    path = program("""
        dev = emu.device(); s, event, n = dev.stream(), dev.event(), dev.notify()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for step in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + step * 1e-6)
                while True: s.sleep(0); event.query()
            except KeyboardInterrupt:
                pass
            s.record(n); s.wait(n); s.synchronize()
    """)
    done = run(sys.executable, path)
    assert (done.returncode, done.stderr) == (0, "")
