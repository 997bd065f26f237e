"""One of two members that are started by hand. Rank 1 makes a second call, after rank 0 has exited."""

import sys
from pathlib import Path

import emu

rank = int(sys.argv[1])
info_file = Path(sys.argv[2])
x = emu.device(rank).array([rank + 1], "i4")
if rank == 0:
    info_file.write_bytes(emu.Communicator.root_info())
print(x.export()[:8], flush=True)  # the job's id

comm = emu.Communicator.from_root_info(info_file.read_bytes(), rank, 2)
comm.all_reduce(x, x)
emu.device().synchronize()
print(x.numpy(), flush=True)

if rank == 1:
    comm.all_reduce(x, x)
    emu.device().synchronize()
