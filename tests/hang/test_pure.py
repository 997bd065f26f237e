"""The analysis and the rendering, without processes."""

from html.parser import HTMLParser

from hypothesis import given, settings, strategies as st
from support import FULL

from emu.evidence.frames import Frame, Line, users_line
from emu.evidence.snapshot import Actor, Phase, RankState, Snapshot, StreamRef, TaskInfo, WaitInfo
from emu.hang.blame import explain_stuck
from emu.hang.proof import prove
from emu.hang.suspects import explain_running, explain_timeout
from emu.report.findings import Finding, name_ranks
from emu.report.html import render_html
from emu.report.text import render


@st.composite
def snapshots(draw):
    size = draw(st.integers(1, 5))
    some = st.frozensets(st.integers(0, size - 1), min_size=1)
    seldom = st.sampled_from([False] * 7 + [True])
    ranks = []
    for rank in range(size):
        state = RankState(rank, draw(st.sampled_from([Phase.ALIVE] * 4 + [Phase.EXITED])), has_free_thread=draw(seldom))
        could = draw(some)
        wait = WaitInfo(
            "waits",
            seconds=1,
            any_of=could | {rank},
            expected=could,
            resource=rank + 1,
            signalled=draw(seldom),
            outsiders=draw(seldom),
        )
        host = (
            WaitInfo("syncs", stream=StreamRef(rank, 0))
            if draw(st.booleans())
            else WaitInfo("meets", all_of=draw(some))
        )
        host.may_expire = draw(seldom)
        state.actors = [Actor(rank, 0, stream=0, wait=wait, pending=1), Actor(rank, 1, wait=host)]
        ranks.append(state)
    for rank, state in enumerate(ranks):
        for other in draw(st.frozensets(st.sampled_from(sorted(state.actors[0].wait.any_of)))):
            ranks[other].actors[0].releases[rank + 1] = TaskInfo("record")
    return Snapshot(ranks)


def stuck_by_search(snapshot):
    """The oracle: the largest set of waits that only its own members, or ranks that have gone, could end."""
    waits = list(snapshot.waiting())

    def is_stuck(wait, chosen, inert):
        if wait.signalled or wait.may_expire or wait.outsiders:
            return False
        if wait.stream:
            return snapshot.stream(wait.stream) in chosen
        if wait.all_of:
            return bool(wait.all_of & inert)
        return wait.any_of <= inert

    best = set()
    for bits in range(2 ** len(waits)):
        chosen = {actor for index, (actor, _) in enumerate(waits) if bits >> index & 1}
        inert = {r.rank for r in snapshot.ranks if r.is_gone or (not r.has_free_thread and chosen.issuperset(r.actors))}
        if len(chosen) > len(best) and all(is_stuck(wait, chosen, inert) for actor, wait in waits if actor in chosen):
            best = chosen
    return best


@settings(max_examples=300 if FULL else 100)
@given(snapshots())
def test_the_proof_agrees_with_a_search_and_everything_can_be_explained(snapshot):
    proof = prove(snapshot)
    stuck, live = proof
    assert set(stuck) == stuck_by_search(snapshot)
    findings = explain_stuck(snapshot, proof)
    assert bool(findings) == bool(stuck)
    assert all(finding.culprits and live.isdisjoint(finding.culprits) for finding in findings)
    assert {actor.rank for actor in stuck} <= {rank for f in findings for rank in f.culprits + f.victims}
    findings += explain_running(snapshot, "stop") + [
        explain_timeout(snapshot, actor).finding for actor, _ in snapshot.waiting()
    ]
    assert all(Finding.from_json(finding.to_json()) == finding for finding in findings)
    assert all(finding.message in render([finding]) for finding in findings)
    assert render_html(findings, snapshot, "prog").count("<h2") >= len(findings)


def ring(size, name="ready"):
    ranks = [RankState(rank) for rank in range(size)]
    for rank, state in enumerate(ranks):
        wait = WaitInfo(f"waits on {name}", Line(f"/{name}.py", 3), any_of=frozenset(range(size)), resource=rank + 1)
        stream = Actor(rank, 0, stream=0, name=name, wait=wait, pending=2, tasks=[TaskInfo(name, wait.line)])
        stream.releases[(rank + 1) % size + 1] = TaskInfo("record", Line("/ring.py", 4))
        state.actors = [stream, Actor(rank, 1, wait=WaitInfo("syncs", stream=StreamRef(rank, 0)))]
    snapshot = Snapshot(ranks)
    return snapshot, explain_stuck(snapshot, prove(snapshot))


def test_a_rank_that_moved_during_the_snapshot_proves_nothing():
    snapshot, findings = ring(3)
    assert findings[0].culprits == [0, 1, 2]
    snapshot.ranks[1].steady = False
    assert prove(snapshot) == ([], {0, 1, 2})


def test_a_thousand_ranks_fit_on_a_screen():
    lines = render(ring(1000)[1]).splitlines()
    assert len(lines) < 20 and max(map(len, lines)) <= 120


def test_code_that_numpy_generates_is_not_the_users():
    stack = [
        Frame("/home/train.py", 10, "<module>"),
        Frame("/env/site-packages/numpy/core/numeric.py", 206, "ones"),
        Frame("<__array_function__ internals>", 200, "copyto"),
    ]
    assert users_line(stack) == Line("/home/train.py", 10)


def test_ranks_are_folded():
    assert [name_ranks(ranks) for ranks in ([3], [1, 0], [5, 0, 2, 3, 4])] == ["rank 3", "ranks 0, 1", "ranks 0, 2-5"]
    assert name_ranks(range(0, 100, 2)) == "ranks 0, 2, 4, 6, 8, 10, ..., 98 (50 in all)"


def test_users_text_stays_text():
    name = '<script>"&[bold]\x1b[2J'
    snapshot, findings = ring(2, name)
    assert "\x1b" not in render(findings) and '<script>"&[bold]\\x1b[2J' in render(findings)
    assert "\x1b[1;31m" in render(findings, colour=True) and "\x1b[2J" not in render(findings, colour=True)
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(render_html(findings, snapshot, name))
    assert "svg" in tags and not {"script", "link", "img"} & set(tags) and name in texts
