import textwrap

import hypothesis
import pytest
from support import PRELUDE

pytest_plugins = ["pytester"]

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
