"""Running into a limit of the machine names the limit, and is never taken for something else."""

import errno
import os
import sys

import posix_ipc
import pytest
from support import refused, run

from emu.ipc import files, namespace
from emu.ipc.segment import Segment
from emu.ipc.semaphore import Semaphore


@pytest.mark.parametrize(
    "action",
    [
        lambda uid: Semaphore.create(uid),
        lambda uid: Semaphore.open(uid),
        lambda uid: Segment.create(f"hccl-dmem-{uid}", 8),
        lambda uid: Segment.open(f"hccl-dmem-{uid}"),
        lambda uid: files.read(f"hccl-log-{uid}"),
        lambda uid: files.write(f"hccl-log-{uid}", b"x"),
        lambda uid: namespace.Namespace.enter(uid.job, None),
        lambda uid: namespace.Namespace(uid.job).take_lease(0),
        lambda uid: namespace.sweep(),
    ],
)
def test_running_out_of_descriptors_advises_ulimit(new_uid, without_descriptors, action):
    with refused(207001, "raise ulimit -n"), without_descriptors():
        action(new_uid())


@pytest.mark.parametrize(
    ("raised", "advice"),
    [
        (OSError("The system limit on the total number of open files has been reached"), "fs.file-max"),
        (MemoryError("Not enough memory"), "ulimit -v"),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "--shm-size"),
    ],
)
def test_limits_of_the_whole_machine_as_posix_ipc_reports_them(new_uid, monkeypatch, raised, advice):
    def fail(*_):
        raise raised

    monkeypatch.setattr(posix_ipc, "Semaphore", fail)
    with refused(207001, advice):
        Semaphore.create(new_uid())


def test_a_python_whose_fcntl_lacks_the_lock_commands(program):
    hide = "import fcntl, runpy, sys; [vars(fcntl).pop(name) for name in dir(fcntl) if 'OFD' in name]"
    done = run(sys.executable, "-c", f"{hide}; runpy.run_path(sys.argv[1])", program("print(emu.exchange(7))"))
    assert (done.stdout, done.stderr) == ("[7]\n", "")
