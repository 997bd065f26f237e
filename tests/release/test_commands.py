"""The released flags of each command. A later release may add flags and choices."""

import pytest
from release import outputs


@pytest.mark.parametrize("command", outputs.pinned("flags"))
def test_flags(command):
    today = outputs.flags(command)
    for flag, old in outputs.pinned("flags")[command].items():
        assert flag in today
        assert today[flag]["values"] == old["values"], flag
        assert set(old["choices"]) <= set(today[flag]["choices"]), flag
