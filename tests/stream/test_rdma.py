import pytest
from support import hold, refused

import emu


@pytest.mark.ranks(3)
def test_write_and_read_move_data_at_the_doorbell():
    dev, rank = emu.device(), emu.rank()
    s, pair = dev.stream(), dev.queue_pair()
    window, local = dev.array([rank, -1]), dev.array([-1, 10 * rank])
    keys = emu.exchange(window.export())
    right, left = dev.open_memory(keys[(rank + 1) % 3]), dev.open_memory(keys[rank - 1])
    write, read = pair.post_write(right[1:], local[1:]), pair.post_read(local[:1], right[:1])
    emu.barrier()
    assert (write.index, read.index, window.numpy()[1], local.numpy()[0]) == (0, 1, -1, -1)
    emu.barrier()
    s.rdma_send(read)
    s.rdma_send(write)
    s.synchronize()
    emu.barrier()
    assert window.numpy().tolist() == [rank, 10 * ((rank - 1) % 3)]
    assert local.numpy()[0] == (rank + 1) % 3
    with refused(107000, "already sent"):
        s.rdma_send(write)
    with refused(107000, "this queue pair leads to"):
        pair.post_write(left, local)
    with refused(107000, "the destination comes first"):
        pair.post_write(local, right)
    emu.barrier()


@pytest.mark.ranks(1)
def test_limits():
    dev = emu.device()
    s, x, big = dev.stream(), dev.zeros(1), dev.empty((50 << 20) + 1, "u1")
    pairs = [dev.queue_pair() for _ in range(32)]
    with refused(207001, "all 32"):
        dev.queue_pair()
    pairs.pop().destroy()
    pair = dev.queue_pair()
    with refused(107000, "at most 50 MiB"):
        pair.post_write(big, big)
    requests = [pair.post_write(x, x) for _ in range(128)]
    release = hold(s)
    s.rdma_send(requests[5])
    with refused(207001, "all 128 WQEs"):
        pair.post_write(x, x)
    release()
    s.synchronize()
    assert pair.post_write(x, x).index == 5
