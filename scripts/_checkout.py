"""Run a module from this checkout, in a Python that has what it needs."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"


def has(*modules: str) -> bool:
    return sys.version_info >= (3, 10) and all(map(importlib.util.find_spec, modules))


def venv_python(extra: str) -> str:
    """The Python of .venv, which is set up at first use and again when setup.cfg changes."""
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"hccl-emu needs Python 3.10 or newer, not {sys.version.split()[0]}")
    python, stamp = VENV / "bin" / "python", VENV / f"installed-{extra}"
    wanted = (ROOT / "setup.cfg").read_bytes()
    if not (stamp.exists() and stamp.read_bytes() == wanted):
        print(f"setting up {VENV} ...", file=sys.stderr)
        install = [python, "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]" if extra else "."]
        # As a plain install does. Under PYTHONDONTWRITEBYTECODE, every launch would otherwise compile the package.
        compile_all = [python, "-m", "compileall", "-q", "emu"]
        for command in ([sys.executable, "-m", "venv", VENV], install, compile_all):
            if subprocess.call(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr):
                sys.exit(f"could not set up {VENV}")
        stamp.write_bytes(wanted)
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return str(python)


def run(python: str, *arguments: str) -> NoReturn:
    os.execv(python, [python, *arguments, *sys.argv[1:]])
