"""Rank 2 is late for emu.world()."""

import os
import time

from ring import BUG, FOR_EVER, rank

import emu

if BUG:
    os.environ["HCCL_CONNECT_TIMEOUT"] = "1"
if BUG and rank == 2:
    time.sleep(FOR_EVER)  # HERE
emu.world()  # HERE
