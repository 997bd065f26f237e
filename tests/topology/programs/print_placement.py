"""Print the rank, its device, and the variables that tell a program the same."""

import os

import emu

print(
    emu.rank(), emu.device().id, *(os.environ[name] for name in ("LOCAL_RANK", "ASCEND_DEVICE_ID", "RANK_TABLE_FILE"))
)
