import pytest
from generated import complaint


@pytest.mark.parametrize("faulty", [False, True], ids=["correct", "faulty"])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled(3)
def test_only_programs_with_a_record_removed_get_a_finding(seed, faulty):
    assert complaint(seed, faulty) == ""
