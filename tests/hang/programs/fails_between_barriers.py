"""Rank 1 fails between two barriers. The argument says how: "raise" or "abort"."""

import os
import sys

import emu

emu.barrier()
if emu.rank() == 1:
    if sys.argv[1] == "abort":
        os.abort()
    raise ZeroDivisionError
emu.barrier()
