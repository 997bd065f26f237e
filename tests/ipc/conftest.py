import contextlib
import os
import resource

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


@pytest.fixture
def without_descriptors():
    """A context manager, in whose block this process can open no file."""

    @contextlib.contextmanager
    def limited():
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    return limited
