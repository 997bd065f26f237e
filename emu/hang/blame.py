"""From waits that have not ended to the ranks at fault.

Every chain of waits ends in a sink of the wait-for graph, and the kind of sink decides the kind of finding: a rank
that has ended ("rank-exited", "rank-failed"), a cycle ("deadlock"), or something that still runs ("slow-rank").
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from emu.evidence.snapshot import Actor, Phase, RankState, Snapshot, Waiter
from emu.hang.graph import Component, Node, WaitGraph
from emu.hang.proof import Proof
from emu.hang.sites import at, ended_sites, running_sites, site_of, task_site, wait_site
from emu.report.findings import NOTIFY_TIMEOUT_CODE, Finding, Site, WaitsFor, agree, name_ranks

STALLED_AFTER = 0.2  # seconds; a job that is making progress has many younger waits
_EDGES_PER_WAIT = 8  # in a finding's ``waits_for``


class TimeoutExplanation(NamedTuple):
    finding: Finding
    covered: list[Actor]  # every waiter that the same finding explains


def explain_stuck(snapshot: Snapshot, proof: Proof) -> list[Finding]:
    """The findings for the waits that can never end."""
    stuck = set(proof.stuck)

    def cannot_act(node: Node) -> bool:
        return node in stuck if isinstance(node, Actor) else node.rank not in proof.live

    graph = WaitGraph(snapshot, proof.stuck, cannot_act)
    return _dead_ends(graph, graph.sinks())


def explain_timeout(snapshot: Snapshot, expired: Actor) -> TimeoutExplanation:
    """Why a wait that could not be proved stuck has timed out."""
    wait = expired.wait
    assert wait
    sinks = WaitGraph(snapshot, [expired]).sinks()
    nodes = _nodes(sinks)
    graph = _graph_of_all_waits(snapshot)
    preamble = f"a wait timed out after {wait.timeout:g} s"
    late = [sink[0] for sink in sinks if _is_busy(graph, sink)]
    dead_ends = [] if late else _dead_ends(graph, sinks)
    a_rank_has_ended = bool(dead_ends) and dead_ends[0].kind != "deadlock"
    if not (late or a_rank_has_ended or any(_is_cycle_of_queues(graph, sink) for sink in sinks)):
        # The waits form a cycle, but a background thread or an expiring host wait may yet break it.
        owing = _owing_ranks(graph, nodes)
        late = [rank for rank in snapshot.ranks if rank.rank in owing and _host_may_act(rank)]
    if late:
        finding = _slow(graph, late, sinks)
        finding.message = f"{preamble}; {finding.message}"
        finding.fix += f" If it only needs longer, raise {wait.timeout_origin}."
    elif dead_ends:
        finding = dead_ends[0]
        finding.message += f"; {preamble}"
        if doubts := [rank.rank for rank in snapshot.ranks if _host_may_act(rank)]:
            who_has = agree(doubts, "has", "have")
            finding.fix += f" This was not proved sooner because {who_has} a thread that can still act."
    else:
        finding = _finding(graph, "slow-rank", cycle=nodes)
        finding.message = f"{preamble}; no rank of this job holds it up"
        finding.fix = f"Look at the program that was given the key. If that needs longer, raise {wait.timeout_origin}."
    return TimeoutExplanation(finding, [waiter.actor for waiter in _waiters(graph.leading_to(nodes))])


def explain_running(snapshot: Snapshot, reason: str) -> list[Finding]:
    """Who a job that is being ended from outside was waiting for."""
    graph = WaitGraph(snapshot, [actor for actor, wait in snapshot.waiting() if wait.seconds > STALLED_AFTER])
    sinks = graph.sinks()
    findings = _dead_ends(graph, sinks)
    for finding in findings:
        finding.fix += " This was not proved: a thread that can still act might have ended the wait."
    if late := [sink[0] for sink in sinks if _is_busy(graph, sink)]:
        findings.append(_slow(graph, late, sinks=[]))
    if not findings and (alive := [rank for rank in snapshot.ranks if not rank.is_gone]):
        findings.append(_all_running(graph, alive))
    if findings:
        findings[0].message = f"{reason}; {findings[0].message}"
    return findings


def explain_failures(snapshot: Snapshot) -> list[Finding]:
    """A finding for each way in which ranks failed, earliest first. Failures that others caused get none."""
    failures = {rank: rank.failure for rank in snapshot.ranks if rank.failure}
    alike: dict[object, list[RankState]] = {}
    followers = []
    for rank in sorted(failures, key=lambda rank: failures[rank].at):
        failure = failures[rank]
        if failure.verdict or (failure.follows is not None and snapshot.ranks[failure.follows].failure):
            followers.append(rank.rank)
        else:
            without_numbers = re.sub(r"\d+", "", failure.what.splitlines()[0])
            innermost_frame = failure.stack[-1] if failure.stack else None
            alike.setdefault((without_numbers, innermost_frame), []).append(rank)
    graph = _graph_of_all_waits(snapshot)
    findings = [_failed(graph, sorted(ranks, key=lambda rank: rank.rank)) for ranks in alike.values()]
    if findings:
        findings[0].victims = sorted({*findings[0].victims, *followers})
    return findings


def _dead_ends(graph: WaitGraph, sinks: list[Component]) -> list[Finding]:
    """The findings for those sinks that are ranks that have ended, or cycles."""
    gone = [node for node, *_ in sinks if isinstance(node, RankState) and node.is_gone]
    findings = []
    if crashed := [rank for rank in gone if rank.phase != Phase.EXITED]:
        findings.append(_failed(graph, crashed))
    elif gone:
        findings.append(_exited(graph, gone))
    # Many ranks often make the same mistake, each in a cycle of its own. Cycles at the same lines are one finding.
    alike: dict[object, list[Component]] = {}
    for cycle in filter(graph.is_cycle, sinks):
        alike.setdefault(frozenset(wait.line for _, wait in _waiters(cycle)), []).append(cycle)
    return findings + [_deadlock(graph, cycles) for cycles in alike.values()]


def _failed(graph: WaitGraph, ranks: list[RankState]) -> Finding:
    sites = [site for rank in ranks for site in ended_sites(rank)]
    for rank in ranks:
        if rank.failure and rank.failure.gave_up:  # the rank gave up on a stream, whose wait may show the cause
            sites += [wait_site(graph, actor, "cause") for actor in rank.actors if actor.wait and actor.pending]
    finding = _finding(graph, "rank-failed", blamed=ranks, extra_sites=sites)
    finding.sites.sort(key=lambda site: site.rank not in finding.culprits)
    for site in finding.sites[len(sites) :]:
        site.role = "behind"
    what = sites[0].what.splitlines()[0][:200]
    if len(ranks) > 1 and what.startswith("was "):
        what = "were " + what.removeprefix("was ")
    finding.message = f"{name_ranks(finding.culprits)} {what}"
    finding.code = None
    if finding.victims:
        finding.fix = "Mend that failure; the waits are its consequences."
    return finding


def _exited(graph: WaitGraph, ranks: list[RankState]) -> Finding:
    waiters = _waiters(graph.waiters_of(ranks))
    waits = [waiter.wait for waiter in waiters]
    last_lines = {wait.last_signal.rank: wait.last_signal.line for wait in waits if wait.last_signal}
    sites = [site for rank in ranks for site in ended_sites(rank, last_lines.get(rank.rank))]
    finding = _finding(graph, "rank-exited", blamed=ranks, extra_sites=sites)
    culprits = name_ranks(finding.culprits)
    who_waits = agree((waiter.actor.rank for waiter in waiters), "still waits", "still wait")
    finding.message = f"{culprits} exited while {who_waits} for {'it' if len(ranks) == 1 else 'them'}"
    advice = _join_distinct(wait.value_advice for wait in waits)
    finding.fix = advice or f"Look for an early exit, or a loop that runs fewer times, in {culprits}."
    if others := {rank for wait in waits for rank in wait.expected} - {*finding.culprits}:
        finding.fix += f" Failing that, look at {name_ranks(others)}, which could also have ended the wait."
    return finding


def _deadlock(graph: WaitGraph, cycles: list[Component]) -> Finding:
    """Blames the ranks that never enqueued what a wait needs. If everything is enqueued, blames the whole cycle."""
    nodes = _nodes(cycles)
    waits = [waiter.wait for waiter in _waiters(nodes)]
    releases = {
        id(task): site_of(graph.snapshot.ranks[other.rank], task.line, f"has, queued behind a wait: {task.what}", other)
        for wait in waits
        for other, task in graph.queued_for(wait)
    }
    finding = _finding(graph, "deadlock", cycle=nodes, extra_sites=list(releases.values()))
    advice = _join_distinct(wait.advice or wait.value_advice for wait in waits)
    if owing := _owing_ranks(graph, nodes):
        finding.culprits = sorted(owing)
        finding.message = f"deadlock: {_say_what_is_missing(graph, nodes, owing)}"
        finding.fix = f"Look in {name_ranks(owing)} for a step that is missing, or comes after the wait."
        if advice:
            finding.fix += f" {advice}"
    else:
        finding.culprits = sorted({node.rank for node in nodes})
        if len(finding.culprits) == len(cycles):
            finding.message = f"deadlock: {agree(finding.culprits, 'waits', 'each wait')} for itself"
        else:
            path = _cycle_path(graph, cycles[0])
            finding.message = f"deadlock: {name_ranks(finding.culprits)} wait for each other ({path})"
        finding.fix = advice or (
            "What each wait needs is queued behind another wait. Enqueue it earlier, or on another stream; "
            "or see whether an earlier one is missing."
        )
    finding.victims = sorted({*finding.victims} - {*finding.culprits})
    _lead_with_failed_tasks(graph.snapshot, finding)
    return finding


def _say_what_is_missing(graph: WaitGraph, nodes: list[Node], owing: set[int]) -> str:
    """The message for a cycle in which the ``owing`` ranks have not enqueued what some waits need."""
    unserved = [waiter for waiter in _waiters(nodes) if graph.unserved(waiter.wait)]
    actor, wait = unserved[0]
    if len(unserved) == 1 and owing == {actor.rank}:
        return f"rank {actor.rank} {wait.what}, and nobody is left to {wait.lacks}"
    blocked = {target for waiter in unserved for target in graph.edges[waiter.actor] if isinstance(target, RankState)}
    if len(unserved) > 1 and not wait.all_of:
        who_is = agree((rank.rank for rank in blocked), "is", "are")
        return f"{who_is} blocked, and what the waits need was never enqueued"
    # Only the ranks that this very wait is for: others in the cycle may owe something else.
    late = [rank for rank in blocked if rank in graph.edges[actor]]
    who_has = agree([rank.rank for rank in late] or graph.unserved(wait), "has", "have")
    message = f"rank {actor.rank} {wait.what}, but {who_has} not {wait.lacks_done}"
    if late:
        lines = {waiter.wait.line for rank in late for waiter in _waiters(rank.host_waits)}
        message += ": it is blocked" if len(late) == 1 else ": they are blocked"
        if len(lines) == 1:
            message += at(lines.pop())
    return message


def _lead_with_failed_tasks(snapshot: Snapshot, finding: Finding) -> None:
    """A culprit's stream may have dropped the missing task after an error that the program has not seen."""
    for culprit in reversed(finding.culprits):
        rank = snapshot.ranks[culprit]
        for actor in rank.actors:
            if actor.error:
                finding.sites.insert(0, site_of(rank, actor.error.line, actor.error.what, actor))
                finding.fix = "A task failed before this, and no synchronize has raised its error. Mend that first."


def _slow(graph: WaitGraph, late: Sequence[Node], sinks: list[Component]) -> Finding:
    """Blames the ``late`` ranks and streams. If they are all part of cycles, the cycles among ``sinks`` are shown."""
    ranks = graph.snapshot.ranks
    sites = []
    for node in late:
        if isinstance(node, RankState):
            sites += running_sites(node)
        else:
            sites.append(task_site(ranks[node.rank], node))
    cycle = _nodes(filter(graph.is_cycle, sinks)) if all(graph.edges.get(node) for node in late) else []
    finding = _finding(graph, "slow-rank", blamed=late, cycle=cycle, extra_sites=sites)
    finding.sites.sort(key=lambda site: site not in sites)
    who_is = agree(finding.culprits, "is", "are")
    if all(ranks[rank].stopped for rank in finding.culprits):
        finding.message = f"{who_is} stopped"
    else:
        finding.message = f"{who_is} alive but late"
    if any(isinstance(node, RankState) and node.host_waits and not node.stopped for node in late):
        finding.fix = "Other threads there are blocked. If those shown will never end the wait, this is a deadlock."
    else:
        finding.fix = f"This is no deadlock: look at what {who_is} doing."
    return finding


def _all_running(graph: WaitGraph, alive: list[RankState]) -> Finding:
    """For a job in which no wait has lasted long."""
    sites = [site for rank in alive if _host_may_act(rank) or rank.stopped for site in running_sites(rank)]
    sites += [wait_site(graph, waiter.actor, "cause") for waiter in graph.snapshot.waiting()]
    culprits = [rank.rank for rank in alive]
    return Finding(
        kind="slow-rank",
        severity="error",
        code=None,
        message=f"{agree(culprits, 'was', 'were')} still running, and none was held up by another",
        culprits=culprits,
        victims=[],
        sites=sites,
    )


def _finding(
    graph: WaitGraph,
    kind: str,
    *,
    blamed: Sequence[Node] = (),
    cycle: Sequence[Node] = (),
    extra_sites: Sequence[Site] = (),
) -> Finding:
    """An error for the caller to word.

    Its sites are the waits in the ``cycle`` or directly on the ``blamed``, then ``extra_sites``, then the waits behind.
    """
    awaited = [node for node in blamed if node in graph.edges]
    direct = dict(_waiters([*cycle, *graph.waiters_of(awaited)]))
    involved = graph.leading_to(dict.fromkeys([*awaited, *cycle]))
    waiters = _waiters(involved)
    behind = [actor for actor, wait in waiters if actor not in direct and not wait.is_relay]
    behind.sort(key=lambda actor: actor.rank)
    sites = [wait_site(graph, actor, "cause") for actor, wait in direct.items() if not wait.is_relay]
    sites += extra_sites
    sites += [wait_site(graph, actor, "behind") for actor in behind]
    code = next((wait.code for wait in direct.values() if wait.code), None)
    if code is None and any(waiter.actor.stream is not None for waiter in waiters):
        code = NOTIFY_TIMEOUT_CODE
    culprits = {node.rank for node in blamed}
    return Finding(
        kind=kind,
        severity="error",
        code=code,
        message="",
        culprits=sorted(culprits),
        victims=sorted({node.rank for node in involved} - culprits),
        sites=sites,
        waits_for=_rank_edges(graph, involved),
    )


def _rank_edges(graph: WaitGraph, nodes: list[Node]) -> list[WaitsFor]:
    """The edges among ``nodes``, by rank. A wait for a stream of the waiter's own rank is left out."""
    inside = set(nodes)
    edges = set()
    for actor, wait in _waiters(nodes):
        targets = [target for target in graph.edges[actor] if target in inside]
        for target in targets[:_EDGES_PER_WAIT]:
            if not (wait.stream and target.rank == actor.rank):
                edges.add(WaitsFor(actor.rank, target.rank))
    return sorted(edges)


def _graph_of_all_waits(snapshot: Snapshot) -> WaitGraph:
    return WaitGraph(snapshot, [waiter.actor for waiter in snapshot.waiting()])


def _nodes(components: Iterable[Component]) -> list[Node]:
    return [node for component in components for node in component]


def _waiters(nodes: Iterable[Node]) -> list[Waiter]:
    return [Waiter(node, node.wait) for node in nodes if isinstance(node, Actor) and node.wait]


def _owing_ranks(graph: WaitGraph, nodes: Iterable[Node]) -> set[int]:
    """The ranks that should end a wait among ``nodes``, but have no task queued that would."""
    return {rank for waiter in _waiters(nodes) for rank in graph.unserved(waiter.wait)}


def _is_busy(graph: WaitGraph, sink: Component) -> bool:
    """Whether a sink is something that runs, rather than a cycle, a rank that has ended, or a wait for an outsider."""
    if graph.is_cycle(sink):
        return False
    node = sink[0]
    if isinstance(node, RankState):
        return not node.is_gone
    return node.wait is None or node.wait.signalled


def _is_cycle_of_queues(graph: WaitGraph, sink: Component) -> bool:
    """Whether a sink is a cycle in which what each wait needs is already queued, behind another of the waits."""
    return graph.is_cycle(sink) and all(isinstance(node, Actor) for node in sink)


def _host_may_act(rank: RankState) -> bool:
    """Whether a thread of the rank runs the program's code, or will when the timeout of its wait expires."""
    expiring = any(waiter.wait.may_expire for waiter in _waiters(rank.host_waits))
    return not rank.is_gone and (rank.has_free_thread or expiring)


def _join_distinct(sentences: Iterable[str]) -> str:
    return " ".join(sentence for sentence in dict.fromkeys(sentences) if sentence)


def _cycle_path(graph: WaitGraph, cycle: Component) -> str:
    """One way round the cycle, as "0 -> 1 -> 0"."""
    positions: dict[Node, int] = {}
    node = cycle[0]
    while node not in positions:
        positions[node] = len(positions)
        node = graph.edges[node][0]
    loop = [*positions, node][positions[node] :]
    steps = [str(rank) for rank, _ in itertools.groupby(step.rank for step in loop)]
    if len(steps) > 9:
        steps = [*steps[:4], "...", *steps[-3:]]
    return " -> ".join(steps)
