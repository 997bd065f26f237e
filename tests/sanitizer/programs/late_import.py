"""A correct program whose wait for a thread begins before anything has imported the emulator."""

import sys
import threading
import time

made = []


def allocate():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name in ("start", "wait", "<module>"):
        time.sleep(0.001)
    import emu

    made.append(emu.device().zeros(4))


thread = threading.Thread(target=allocate)
thread.start()
thread.join()
made[0].numpy()
