"""Start an idle thread in each library given, and print the names of those whose thread might yet call the emulator."""

import ctypes
import os
import sys
import time
from pathlib import Path

from emu.hang import native


def is_asleep(tid):
    return not Path(f"/proc/self/task/{tid}/syscall").read_text().startswith("running")


if __name__ == "__main__":
    libraries = {ctypes.CDLL(path).start_worker(): os.path.basename(path) for path in sys.argv[1:]}
    while not all(map(is_asleep, libraries)):
        time.sleep(0.002)
    free = native.free_threads(in_python=())
    print(*(name for tid, name in libraries.items() if tid in free))
