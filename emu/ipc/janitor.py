"""A process that does for a job without a launcher what a launcher would do for its names.

It keeps the job while ranks are still to come, so that one which left early is not forgotten. And it removes the names
if the job's last process is killed.
"""

import contextlib
import os
import sys
import time
from collections.abc import Sequence

from emu.ipc import namespace, processes
from emu.ipc.names import MissingName

_INTERVAL = 0.1  # seconds
_LEASE_FD = 3
_BOOT = """import os, sys
os.closerange(4 if sys.argv[2] else 3, os.sysconf("SC_OPEN_MAX"))
os.chdir("/")
sys.path[:] = sys.argv[3:]
from emu.ipc.janitor import watch
watch(int(sys.argv[1]), sys.argv[2].split())"""


def start(job: int, awaited: Sequence[str]) -> None:
    """It is no child of ours, so the program's ``wait`` does not see it. Without it, the next launch cleans up.

    It keeps the job until the ``awaited`` processes have ended, or until ``namespace.stop_keeping``.
    """
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    path = [package_root, *(each for each in sys.path if isinstance(each, str) and os.path.isabs(each))]
    command = ["sh", "-c", '"$@" &', "sh", sys.executable, "-ISB", "-c", _BOOT, str(job), " ".join(awaited), *path]
    environment = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        if awaited:  # we take the lease for it, since we may have left the job before it runs
            lease = namespace.open_keepers_lease(job)
            stack.callback(os.close, lease)
            actions.insert(0, (os.POSIX_SPAWN_DUP2, lease, _LEASE_FD))
        os.waitpid(os.posix_spawn("/bin/sh", command, environment, file_actions=actions, setpgroup=0), 0)


def watch(job: int, awaited: Sequence[str]) -> None:
    with contextlib.suppress(MissingName):  # the job has ended in order
        space = namespace.Namespace(job)
        if awaited:
            while os.fstat(_LEASE_FD).st_nlink and any(map(processes.is_alive, awaited)):
                time.sleep(_INTERVAL)
            os.close(_LEASE_FD)
        while space.in_use():
            time.sleep(_INTERVAL)
        space.leave()
