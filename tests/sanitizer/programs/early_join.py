"""A correct program, ordered by a join that begins before the rank's first call, and by a forced destroy."""

import threading
import time

import emu

made = []


def allocate():
    time.sleep(0.1)  # so that the join has begun; the program is as correct if it has not
    made.append(emu.device().zeros(4))


thread = threading.Thread(target=allocate)
thread.start()
thread.join()
made[0].numpy()

stream = emu.device().stream()
ran = threading.Event()
stream.launch(lambda out: ran.set(), writes=made)
ran.wait()
stream.destroy(force=True)
made[0].free()
