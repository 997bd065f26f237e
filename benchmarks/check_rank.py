"""The job that ``check.py`` times: two ranks pass a small buffer to and fro. The argument is the number of tasks."""

import sys

import emu

TASKS_PER_ROUND = 12  # six on each rank

device = emu.device()
stream = device.stream()
inbox, result = device.zeros(16), device.zeros(16)
full, empty = device.notify(), device.notify()
inbox_key, full_key, empty_key = emu.exchange((inbox.export(), full.export(), empty.export()))[1 - emu.rank()]
peer_inbox = device.open_memory(inbox_key)
peer_full, peer_empty = device.open_notify(full_key), device.open_notify(empty_key)
for _ in range(int(sys.argv[1]) // TASKS_PER_ROUND):
    stream.copy(peer_inbox, result)
    stream.record(peer_full)
    stream.wait(full)
    stream.reduce(result, inbox, "max")
    stream.record(peer_empty)
    stream.wait(empty)
stream.synchronize()
emu.barrier()
