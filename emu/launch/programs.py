"""From a command line to the function that a new process calls to become that program."""

from __future__ import annotations

import functools
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from emu.errors import EmuError
from emu.launch import forked

# Variables that are read once, as the interpreter or NumPy loads: a fork cannot honour a new value.
_READ_AT_START = re.compile(r"(PYTHON|LD_|LC_|MALLOC_|NPY_|OMP_|OPENBLAS_|MKL_).*|LANG|TZ")


@dataclass(frozen=True)
class Program:
    """What some consecutive ranks run."""

    count: int
    enter: Callable[[], NoReturn]
    environment: Mapping[str, str] = field(default_factory=dict)
    recipe: object = None  # if its ranks stay forks: something to pickle, from which a second parent makes ``enter``


def program_for(
    count: int, command: Sequence[str], environment: Mapping[str, str], folder: str | None = None
) -> Program:
    """``command`` is an executable, ``script.py`` or ``-m module``, with its arguments, as seen from ``folder``."""
    if folder is None:
        return _program_for(count, command, environment)
    here = os.getcwd()
    try:
        os.chdir(folder)
        program = _program_for(count, command, {**environment, "PWD": folder})
    finally:
        os.chdir(here)
    enter = functools.partial(_enter_in, folder, program.enter)
    return Program(count, enter, program.environment, enter if program.recipe else None)


def _enter_in(folder: str, enter: Callable[[], NoReturn]) -> NoReturn:
    os.chdir(folder)
    enter()


def _program_for(count: int, command: Sequence[str], environment: Mapping[str, str]) -> Program:
    executable, argv = _resolve(command, environment)
    if _is_this_python(executable) and (python := forked.parse_command(argv[1:])) and _can_fork(python, environment):
        return Program(count, python.run, environment, recipe=python.run)
    return Program(count, functools.partial(_execute, executable, argv), environment)


def executable_for(command: Sequence[str]) -> Callable[[], NoReturn]:
    """As ``program_for``, but never in a fork: a Python program too gets an interpreter of its own."""
    return functools.partial(_execute, *_resolve(command, {}))


def _resolve(command: Sequence[str], environment: Mapping[str, str]) -> tuple[str, list[str]]:
    """The path of the executable, and its ``argv``."""
    name, *arguments = command
    if name == "-m" or name.endswith(".py"):
        if name != "-m" and not os.path.exists(name):
            name = shutil.which(name) or name
        arguments.insert(0, name)
        name = sys.executable
    search = environment.get("PATH", os.environ.get("PATH", os.defpath))
    executable = shutil.which(name, path=f"{search}{os.pathsep}.")
    if executable is None:
        reason = "it is not executable" if os.path.exists(name) else "no such program"
        raise EmuError(f"cannot run {name!r}: {reason}")
    return executable, [name, *arguments]


def _is_this_python(executable: str) -> bool:
    """Whether it is the same binary, called from the same folder. The folder chooses the virtual environment."""
    folder = os.path.dirname(os.path.abspath(executable))
    our_folder = os.path.dirname(os.path.abspath(sys.executable))
    return os.path.samefile(executable, sys.executable) and os.path.samefile(folder, our_folder)


def _can_fork(python: forked.PythonCommand, environment: Mapping[str, str]) -> bool:
    changed = any(
        _READ_AT_START.fullmatch(name) and os.environ.get(name) != value for name, value in environment.items()
    )
    return not changed and not python.shadows_loaded_module() and len(os.listdir("/proc/self/task")) == 1


def _execute(executable: str, argv: Sequence[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(executable, list(argv))
    except OSError as error:
        os.write(2, os.fsencode(f"emurun: cannot run {executable}: {error.strerror}\n"))
        os._exit(126)
