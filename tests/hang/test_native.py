"""Which threads of compiled code hold a proof off."""

import shutil
import sys
from pathlib import Path

from support import run

PROGRAMS = Path(__file__).parent / "programs"
OPENBLAS_BUILDS = {
    "NumPy 1.24": "libopenblas64_p-r0-15028c96.3.21.so",
    "NumPy 1.26": "libopenblas64_p-r0-0cf96a72.3.23.dev.so",
    "NumPy 2": "libscipy_openblas64_-32a4b2a6.so",
    "SciPy": "libscipy_openblas-6cdc3b4a.so",
    "conda-forge": "libopenblasp-r0.3.34.so",
    "Debian": "libopenblasp-r0.3.21.so",
}


def test_idle_threads_of_openblas_are_ignored_and_those_of_other_libraries_are_not(tmp_path):
    others = ["libloader.so", "libmy_openblas_pool.so"]
    built = tmp_path / "built.so"
    done = run("gcc", "-shared", "-fPIC", "-pthread", PROGRAMS / "idle_worker.c", "-o", built)
    assert done.returncode == 0, done.stderr
    copies = [shutil.copy(built, tmp_path / name) for name in [*OPENBLAS_BUILDS.values(), *others]]
    done = run(sys.executable, PROGRAMS / "idle_libraries.py", *copies)
    assert done.stdout.split() == others, done.stderr
