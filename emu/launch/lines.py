"""Recognising a *launch line*: a command that starts ranks, and so is not told that it is one.

Ranks below any other command are found and watched too. They only inherit that command's ``RANK`` and ``WORLD_SIZE``.
"""

import itertools
import os
from collections.abc import Sequence

from emu.job.relatives import SHELLS

_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun", "srun", "torchrun", "accelerate", "deepspeed", "msrun")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch")


def is_launcher(command: Sequence[str]) -> bool:
    """Whether the command exists to start ranks."""
    return os.path.basename(command[0]).partition(".")[0] in _LAUNCHERS or any(
        flag == "-m" and module in _LAUNCHER_MODULES for flag, module in itertools.pairwise(command[:4])
    )


def is_shell_script(command: Sequence[str]) -> bool:
    return os.path.basename(command[0]) in SHELLS or command[0].endswith((".sh", ".bash"))


def looks_like_python(command: Sequence[str]) -> bool:
    return command[0] == "-m" or command[0].endswith(".py") or os.path.basename(command[0]).startswith("python")
