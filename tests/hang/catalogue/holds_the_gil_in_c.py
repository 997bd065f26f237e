"""Rank 0 backtracks in a regular expression, with the GIL held, before it records."""

import re

from ring import BUG, mine, rank, right, s

import emu

if rank == 0 and BUG:
    re.match("(a+)+b", "a" * 99)  # HERE
s.record(right)
s.wait(mine)
s.synchronize()
emu.barrier()
