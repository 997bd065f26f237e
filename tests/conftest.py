import inspect
import pickle
import textwrap

import hypothesis
import pytest
from support import EMURUN, PRELUDE, ROOT, run

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def program(tmp_path):
    """Write a Python program, after the usual imports on line 1, and return its path."""

    def write(source, name="prog.py"):
        path = tmp_path / name
        path.write_text(PRELUDE + textwrap.dedent(source).lstrip("\n"))
        return path

    return write


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(n): run the test's body on every rank of a job")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    body = (
        f"import pickle, runpy, sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
        f"runpy.run_path({str(pyfuncitem.path)!r})[{pyfuncitem.originalname!r}](**pickle.loads({pickle.dumps(arguments)}))"
    )
    done = run(EMURUN, "-n", marker.args[0], "-m", "timeit", "-n1", "-r1", f"exec({body!r}, {{}})")
    assert done.returncode == 0, done.stderr
    return True
