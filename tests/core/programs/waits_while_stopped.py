"""Three timeouts of 2 s run while the test stops the process. With ``late``, they expire though it runs."""

import sys
import threading

import emu

dev = emu.device()
waiter, runner, recorder = dev.stream(), dev.stream(), dev.stream()
go, resumed = dev.notify(), threading.Event()
results = []


def attempt(call):
    try:
        call()
        results.append(0)
    except emu.EmuError as error:
        results.append(error.code)


def kernel():
    print("started", flush=True)
    resumed.wait(3 if "late" in sys.argv else None)


waiter.wait(go, timeout=2)
runner.launch(kernel, attributes={"timeout": 2})
host = threading.Thread(target=attempt, args=[lambda: runner.synchronize(timeout=2)])
host.start()
sys.stdin.readline()
if "late" not in sys.argv:
    recorder.record(go)
    resumed.set()
host.join()
attempt(waiter.synchronize)
attempt(runner.synchronize)
print(*results)
