"""The board and the task log, read from outside a rank that cannot help."""

import contextlib
import signal
import sys

import pytest
from hypothesis import given, strategies as st
from support import started, until

import emu
from emu.evidence.sealed import Sealed
from emu.evidence.strings import StringTableReader
from emu.evidence.task_log import TaskLogCopy
from emu.evidence.wait_table import WaitKind, WaitTableCopy
from emu.ipc.names import Uid
from emu.job.job import Job
from emu.job.task_types import TaskType


@given(st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1)), st.integers(0, 16 * 8 - 1))
def test_a_record_with_any_bit_changed_is_rejected(values, bit):
    record, memory = Sealed("QI"), bytearray(16)
    assert record.read(bytes(memory)) is None
    record.write(memoryview(memory), 0, *values)
    assert record.read(bytes(memory)) == values
    memory[bit // 8] ^= 1 << bit % 8
    assert record.read(bytes(memory)) is None


def test_a_stopped_ranks_waits_and_tasks_can_be_read(program):
    path = program("""
        dev = emu.device(); s, x, n = dev.stream("copy"), dev.zeros(4), dev.notify("ready")
        for _ in range(5000): s.copy(x, x)
        s.wait(n, timeout=math.inf)
        s.sleep(0)
        print(n.export(), flush=True)
        s.synchronize()
    """)
    with started(sys.executable, path) as rank:
        job = Job.observe(Uid.find(rank.stdout.readline()).job)

        def waits():
            return {slot.wait.kind: slot for slot in WaitTableCopy.read(job.file("waits-0")).slots if slot.wait}

        until(lambda: waits().keys() == {WaitKind.NOTIFY, WaitKind.STREAM})
        rank.send_signal(signal.SIGSTOP)
        stream, host, texts = (
            waits()[WaitKind.NOTIFY],
            waits()[WaitKind.STREAM],
            StringTableReader(job.file("strings-0")),
        )
        assert job.is_alive(0)
        assert (stream.enqueued, stream.done, texts.text(stream.owner.name)) == (5002, 5000, "copy")
        assert (texts.text(stream.wait.name), str(texts.line(stream.wait.site))) == ("ready", "prog.py:4")
        assert str(texts.line(host.wait.site)) == "prog.py:7"
        log = TaskLogCopy.read(Uid(job.id, 0, stream.owner.log)).entries()
        assert 2048 <= len(log) < 5000
        assert [entry.position for entry in log] == list(range(5002 - len(log), 5002))
        assert [(entry.type, bool(entry.finished_at)) for entry in log[-3:]] == [
            (TaskType.MEMCPY, True),
            (TaskType.NOTIFY_WAIT, False),
            (TaskType.USLEEP, False),
        ]
    assert not job.is_alive(0)
    job.namespace.leave()


def test_a_call_that_contextlib_makes_has_the_programs_line(emu_device):
    with contextlib.ExitStack() as stack:
        stack.callback(emu_device.default_stream.launch, lambda: 1 / 0)
    with pytest.raises(emu.EmuError, match=r"from test_evidence\.py:\d+ failed"):
        emu_device.synchronize()
