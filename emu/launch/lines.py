"""Recognising a *launch line*: a command that starts ranks, and so is not told that it is one.

Ranks below any other command are found and watched too. They only inherit that command's ``RANK`` and ``WORLD_SIZE``.
"""

import itertools
import os
import re
from collections.abc import Sequence

from emu.job.relatives import SHELLS, WRAPPERS

_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun", "srun", "torchrun", "accelerate", "deepspeed", "msrun")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_STARTS_RANKS = re.compile(rf"\bRANK(_ID)?=|\b({'|'.join(_LAUNCHERS + _LAUNCHER_MODULES)})\b")


def is_launcher(command: Sequence[str]) -> bool:
    """Whether the command exists to start ranks."""
    return any(os.path.basename(word).partition(".")[0] in _LAUNCHERS for word in _programs(command)) or any(
        flag == "-m" and module in _LAUNCHER_MODULES for flag, module in itertools.pairwise(command)
    )


def is_shell_script(command: Sequence[str]) -> bool:
    """Or another program that runs commands of the user's."""
    return any(
        os.path.basename(word) in (*SHELLS, "make", "ctest") or word.endswith((".sh", ".bash")) or _runs_in_shell(word)
        for word in _programs(command)
    )


def starts_ranks(command: Sequence[str]) -> bool:
    """Whether it is a launcher, or a script that visibly gives ranks their numbers or calls a launcher."""
    if not is_shell_script(command):
        return is_launcher(command)
    texts = [*command, *(_beginning_of(word, 1 << 16) for word in command)]
    return any(_STARTS_RANKS.search(text) for text in texts)


def _programs(command: Sequence[str]) -> Sequence[str]:
    """The words that may name its program."""
    return command if os.path.basename(command[0]) in WRAPPERS else command[:1]


def _runs_in_shell(path: str) -> bool:
    first_line = _beginning_of(path, 200).partition("\n")[0] if os.sep in path else ""
    return first_line.startswith("#!") and any(os.path.basename(word) in SHELLS for word in first_line.split())


def _beginning_of(path: str, nbytes: int) -> str:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read(nbytes))


def looks_like_python(command: Sequence[str]) -> bool:
    return command[0] == "-m" or command[0].endswith(".py") or os.path.basename(command[0]).startswith("python")
