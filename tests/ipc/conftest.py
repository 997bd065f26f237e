import os

import pytest

from emu.ipc.names import UidSource
from emu.ipc.namespace import Namespace


@pytest.fixture
def new_uid():
    """Ids of a job that lives as long as the test."""
    job = int.from_bytes(os.urandom(4), "little")
    space = Namespace.enter(job, lambda fd: os.ftruncate(fd, 1))
    yield UidSource(job, 0)
    space.leave()
