"""Rank 0 handles the timeout of a wait for rank 1, which stays busy until the file in the argument exists."""

import sys
import time
from pathlib import Path

import emu

handled = Path(sys.argv[1])
dev = emu.device()
s = dev.stream()
notify = dev.notify()
emu.exchange(notify.export())
if emu.rank() == 0:
    for _ in range(50):
        s.wait(notify, timeout=0.5)
    try:
        s.synchronize()
    except emu.EmuError as error:
        print(error.code, error.findings[0]["kind"], s.query())
    s.destroy(force=True)
    handled.touch()
while not handled.exists():
    time.sleep(0.01)
