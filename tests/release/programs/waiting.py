"""A rank that is blocked until it reads a line. The pinned status holds this file's line numbers."""

import os
import threading

import emu


def release():
    input()
    emu.device().stream().record(go)


device = emu.device()
stream = device.stream("main")
data = device.zeros(1024, "u1")
go = device.notify("go")
threading.Thread(target=release).start()
stream.wait(go, timeout=80)
print(os.environ["EMU_JOB"])
stream.synchronize()
