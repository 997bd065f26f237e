"""The parts of a finding that follow from the wait-for graph alone, whoever is blamed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from emu.evidence.snapshot import Actor, Snapshot, Waiter
from emu.hang.graph import Component, Node, WaitGraph
from emu.hang.sites import wait_site
from emu.report.findings import NOTIFY_TIMEOUT_CODE, Finding, Site, WaitsFor

_EDGES_PER_WAIT = 8  # in a finding's ``waits_for``


def new_finding(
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
    direct = dict(waiters_in([*cycle, *graph.waiters_of(awaited)]))
    involved = graph.leading_to(dict.fromkeys([*awaited, *cycle]))
    waiters = waiters_in(involved)
    behind = [actor for actor, wait in waiters if actor not in direct and not wait.is_relay]
    behind.sort(key=lambda actor: actor.rank)
    sites = [wait_site(graph, actor, "cause") for actor, wait in direct.items() if not wait.is_relay]
    sites += extra_sites
    sites += [wait_site(graph, actor, "behind") for actor in behind]
    code = next((wait.code for wait in direct.values() if wait.code), None)
    if code is None and any(waiter.actor.stream is not None for waiter in waiters):
        code = NOTIFY_TIMEOUT_CODE
    culprits = {node.rank for node in blamed}
    finding = Finding(
        kind=kind,
        severity="error",
        code=code,
        message="",
        culprits=sorted(culprits),
        victims=sorted({node.rank for node in involved} - culprits),
        sites=sites,
        waits_for=_rank_edges(graph, involved),
    )
    name_members(graph, finding, direct)
    return finding


def name_members(graph: WaitGraph, finding: Finding, nodes: Iterable[Node]) -> None:
    """Where a rank of the job does not say who is meant, add which members of a communicator the culprits are."""
    unserved = [wait for _, wait in waiters_in(nodes) if graph.unserved(wait)]
    members = {member for wait in unserved for member in wait.awaited_members}
    finding.culprit_members = sorted(member for member in members if member.job_rank in finding.culprits)


def _rank_edges(graph: WaitGraph, nodes: list[Node]) -> list[WaitsFor]:
    """The edges among ``nodes``, by rank. A wait for a stream of the waiter's own rank is left out."""
    inside = set(nodes)
    edges = set()
    for actor, wait in waiters_in(nodes):
        targets = [target for target in graph.edges[actor] if target in inside]
        for target in targets[:_EDGES_PER_WAIT]:
            if not (wait.stream and target.rank == actor.rank):
                edges.add(WaitsFor(actor.rank, target.rank))
    return sorted(edges)


def graph_of_all_waits(snapshot: Snapshot) -> WaitGraph:
    return WaitGraph(snapshot, [waiter.actor for waiter in snapshot.waiting()])


def nodes_of(components: Iterable[Component]) -> list[Node]:
    return [node for component in components for node in component]


def waiters_in(nodes: Iterable[Node]) -> list[Waiter]:
    return [Waiter(node, node.wait) for node in nodes if isinstance(node, Actor) and node.wait]


def owing_ranks(graph: WaitGraph, nodes: Iterable[Node]) -> set[int]:
    """The ranks that should end a wait among ``nodes``, but have no task queued that would."""
    return {rank for waiter in waiters_in(nodes) for rank in graph.unserved(waiter.wait)}
