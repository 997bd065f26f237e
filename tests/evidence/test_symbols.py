import concurrent.futures
import threading

from support import ROOT, run

from emu.evidence import binutils, symbols


def test_a_place_that_another_thread_is_looking_up_still_gets_its_line(compiled, monkeypatch):
    program = compiled(ROOT / "examples/host/wait_first.c")
    (main,) = (line.split()[0] for line in run("nm", program).stdout.splitlines() if line.endswith(" T main"))
    place, addr2line = symbols.code_address(str(program), int(main, 16)), binutils.addr2line
    began, may_end = threading.Event(), threading.Event()

    def slow_at_first(*arguments):
        if not began.is_set():
            began.set()
            may_end.wait()
        return addr2line(*arguments)

    monkeypatch.setattr(binutils, "addr2line", slow_at_first)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(symbols.look_up, place)
        began.wait()
        second = symbols.look_up(place)
        may_end.set()
    assert second == first.result() and second[0].function == "main" and second[0].file.endswith("wait_first.c")
