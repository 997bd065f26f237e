"""A token goes round a ring three times, but rank 1 stops after two. Give --fixed for the mended program."""

import sys

import emu

rank, size = emu.rank(), emu.world_size()
dev = emu.device()
s, token = dev.stream(), dev.notify(name="token")
right_token = dev.open_notify(emu.exchange(token.export())[(rank + 1) % size])
emu.barrier()

rounds = 2 if rank == 1 and "--fixed" not in sys.argv else 3
for _ in range(rounds):
    if rank == 0:
        s.record(right_token)
        s.wait(token)
    else:
        s.wait(token)
        s.record(right_token)
s.synchronize()
