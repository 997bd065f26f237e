"""List the threads' frames again and again, while collections fall at every point and free thread-local objects."""

import gc
import threading
import time

from emu.hang.stacks import current_frames


def look(depth):
    if depth:
        look(depth - 1)
    else:
        current_frames().clear()


for _ in range(8):
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
for step in range(3000):
    gc.set_threshold(1 + step % 9)
    cycle = threading.local()
    cycle.me = [cycle]
    del cycle
    look(step % 3)
