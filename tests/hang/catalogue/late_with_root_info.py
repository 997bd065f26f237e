"""Rank 0 is late for a communicator that is made from its root info."""

import os
import time

from ring import BUG, FOR_EVER, rank, size

import emu

info = emu.exchange(emu.Communicator.root_info())[0]
if BUG:
    os.environ["HCCL_CONNECT_TIMEOUT"] = "1"
if BUG and rank == 0:
    time.sleep(FOR_EVER)  # HERE
emu.Communicator.from_root_info(info, rank, size)  # HERE
