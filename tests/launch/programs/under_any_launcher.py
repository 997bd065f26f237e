"""Usage: WHAT VALUE [DELAY OF RANK 0, ...]. Two ranks add VALUE up, race or deadlock, however they were started.

With WORKERS set to a start method of multiprocessing, it starts them itself.
"""

import multiprocessing
import os
import sys
import time

WHAT, VALUE, *DELAYS = sys.argv[1:]
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK_ID" if "RANK_TABLE_FILE" in os.environ else "RANK")


def be_rank(rank, root_info=None):
    time.sleep(float(DELAYS[rank]) if DELAYS else 0)  # as if its imports took that long
    import numpy as np

    import emu

    if root_info:
        if rank == 0:
            root_info.put(info := emu.Communicator.root_info())
        else:
            info = root_info.get()
        emu.device(rank)
        comm = emu.Communicator.from_root_info(info, rank, 2)
    elif "RANK_TABLE_FILE" in os.environ:
        comm = emu.Communicator.from_rank_table(os.environ["RANK_TABLE_FILE"], rank)
    else:
        comm = emu.world()
    dev = emu.device()
    x = dev.array([int(VALUE)], "i4")
    if WHAT == "deadlock":
        comm.recv(x, 1 - rank)  # HERE deadlock
        comm.send(x, 1 - rank)
    comm.all_reduce(x, x)
    dev.synchronize()
    os.write(1, f"{VALUE} makes {x.numpy()[0]} on rank {comm.rank} of {comm.size}\n".encode())
    if WHAT == "race":
        key = dev.array(np.frombuffer(x.export().encode().ljust(128), "u1"))
        comm.broadcast(key, 0)
        dev.synchronize()
        shared = dev.open_memory(key.numpy().tobytes()) if rank else x
        dev.default_stream.copy(shared, dev.zeros(1, "i4"))  # HERE race
        comm.barrier()
        dev.synchronize()


if __name__ == "__main__" and "WORKERS" in os.environ:
    context = multiprocessing.get_context(os.environ["WORKERS"])
    queue = context.SimpleQueue()
    workers = [context.Process(target=be_rank, args=(rank, queue)) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))
elif __name__ == "__main__":
    be_rank(int(next(os.environ[name] for name in RANK_VARIABLES if name in os.environ)))
