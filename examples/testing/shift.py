"""The code under test: every rank passes an array to its right neighbour."""

import emu


def shift_right(values):
    """Returns the left neighbour's values."""
    dev = emu.device()
    s, inbox, arrived = dev.stream(), dev.zeros(len(values), values.dtype), dev.notify(name="arrived")
    memory_key, notify_key = emu.exchange((inbox.export(), arrived.export()))[(emu.rank() + 1) % emu.world_size()]
    s.copy(dev.open_memory(memory_key), dev.array(values))
    s.record(dev.open_notify(notify_key))
    s.wait(arrived)
    s.synchronize()
    received = inbox.numpy()
    emu.barrier()
    return received
