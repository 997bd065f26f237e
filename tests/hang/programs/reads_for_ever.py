"""Rank 2 reads an empty pipe while the others wait for it in a barrier."""

import os

import emu

emu.barrier()
if emu.rank() == 2:
    os.read(os.pipe()[0], 1)  # HERE
emu.barrier()
