"""A pool's thread uses a stream without selecting its device."""

from concurrent.futures import ThreadPoolExecutor

from ring import BUG, rank, s

import emu


def work():
    if not BUG:
        emu.device()
    s.sleep(0)  # HERE


if rank == 1:
    ThreadPoolExecutor().submit(work).result()
