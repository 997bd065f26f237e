"""Starts threads in awkward ways while a sync trace, whose path is the argument, watches them."""

import os
import sys
import threading

from emu.evidence.sync_trace import SyncTrace
from emu.sanitizer.threads import watch_threads

trace = SyncTrace(sys.argv[1], 0)
watch_threads(trace)

if os.fork() == 0:
    for _ in range(700):  # enough records to fill a chunk
        thread = threading.Thread()
        thread.start()
        thread.join()
    os._exit(0)
os.wait()

thread = threading.Thread(target=print, args=["ran"])
threading.stack_size(1 << 60)  # more than any address space
try:
    thread.start()
except RuntimeError:
    threading.stack_size(0)
    if sys.version_info >= (3, 13):  # Python itself refuses a second try
        thread = threading.Thread(target=print, args=["ran"])
    thread.start()
thread.join()
trace.end()
