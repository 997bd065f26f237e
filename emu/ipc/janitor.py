"""A process that removes a job's names if the job's last process is killed. Only a job without a launcher needs one."""

import contextlib
import os
import sys
import time

from emu.ipc import namespace
from emu.ipc.names import MissingName

_INTERVAL = 0.1  # seconds
_BOOT = """import os, sys
os.closerange(3, os.sysconf("SC_OPEN_MAX"))
os.chdir("/")
sys.path[:] = sys.argv[2:]
from emu.ipc.janitor import watch
watch(int(sys.argv[1]))"""


def start(job: int) -> None:
    """It is no child of ours, so the program's ``wait`` does not see it. Without it, the next launch cleans up."""
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    path = [package_root, *(each for each in sys.path if isinstance(each, str) and os.path.isabs(each))]
    command = ["sh", "-c", '"$@" &', "sh", sys.executable, "-ISB", "-c", _BOOT, str(job), *path]
    environment = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    silence = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
    with contextlib.suppress(OSError):
        os.waitpid(os.posix_spawn("/bin/sh", command, environment, file_actions=silence, setpgroup=0), 0)


def watch(job: int) -> None:
    with contextlib.suppress(MissingName):  # the job has ended in order
        space = namespace.Namespace(job)
        while space.in_use():
            time.sleep(_INTERVAL)
        space.leave()
