import pytest
from support import EMURUN, ROOT, run


@pytest.mark.parametrize(("ranks", "mib"), [(1, 1), (2, 16), (3, 1), (8, 16), (64, 0.25), (5, 1e-5)])
def test_ring_allreduce_under_1024_descriptors(ranks, mib):
    done = run("bash", "-c", f"ulimit -n 1024; {EMURUN} -n {ranks} examples/ring_allreduce.py --mib {mib}", cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(f"ok: {ranks} ranks")
