"""Rank 2 exits before an exchange, for which rank 3 is merely late."""

import sys
import time

from ring import BUG, FOR_EVER, rank

import emu

if BUG and rank == 2:
    sys.exit()
if BUG and rank == 3:
    time.sleep(FOR_EVER)
emu.exchange(rank)  # HERE
