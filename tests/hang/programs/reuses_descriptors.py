"""A rank closes all descriptors above 2, gives the numbers to a file of its own, and has its stack dumped.

Usage: reuses_descriptors.py FILE REUSE ENDING.

- REUSE is "many" to open the file 200 times, or "exact" to give it the very number that the dump file had as well.
- ENDING is "crash"; "check-and-crash", which first does what the rank's agent does at its next tick; or "hold-gil",
  for which the launcher asks with a signal when the job times out.
"""

import ctypes
import os
import sys

import emu
from emu.hang import dump


def dump_descriptors():
    return [fd for fd in range(3, 1100) if "-dump-" in os.path.realpath(f"/proc/self/fd/{fd}")]


def main(path, reuse, ending):
    emu.rank()
    (dump_fd,) = dump_descriptors()
    libc = ctypes.PyDLL(None)  # its calls keep the GIL
    sys.setswitchinterval(1000)  # so from here on, the agent runs only when this thread gives the GIL up
    os.closerange(3, 1100)
    for _ in range(200):
        own = os.open(path, os.O_WRONLY | os.O_CREAT)
    if reuse == "exact":
        libc.dup2(own, dump_fd)
    if ending == "check-and-crash":
        dump.check_descriptor()
    if ending == "hold-gil":
        while True:
            libc.pause()
    libc.abort()  # HERE


if __name__ == "__main__":
    main(*sys.argv[1:])
