"""From waits that have not ended to the ranks at fault."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from emu.evidence.snapshot import Actor, Phase, RankState, Snapshot, WaitInfo
from emu.hang.graph import Node, WaitGraph
from emu.hang.sites import ended_sites, running_sites, site_of, task_site, wait_site
from emu.report.findings import NOTIFY_TIMEOUT_CODE, Finding, Site, agree, name_ranks

STALLED_AFTER = 0.2  # seconds; a job that is making progress has many younger waits


def explain_stuck(snapshot: Snapshot, stuck: Sequence[Actor], live: set[int]) -> list[Finding]:
    """The findings for what ``prove`` found."""
    members = set(stuck)
    graph = WaitGraph(
        snapshot, stuck, lambda node: node in members if isinstance(node, Actor) else node.rank not in live
    )
    return _dead_ends(graph, graph.ends())


def explain_timeout(snapshot: Snapshot, expired: Actor) -> tuple[Finding, list[Actor]]:
    """Why a wait that could not be proved stuck has timed out, and every wait that the same finding covers."""
    wait = expired.wait
    assert wait
    ends = WaitGraph(snapshot, [expired]).ends()
    graph = WaitGraph(snapshot, [actor for actor, _ in snapshot.waiting()])
    preamble = f"a wait timed out after {wait.timeout:g} s"
    holders = [part[0] for part in ends if _is_busy(graph, part)]
    dead = [] if holders else _dead_ends(graph, ends)
    if not holders and not (dead and dead[0].kind != "deadlock") and not any(_all_queued(graph, part) for part in ends):
        # The waits go round in a circle, but a background thread or an expiring host wait may yet break it.
        nodes = [node for part in ends for node in part]
        circle = {rank for _, wait in _unserved(graph, nodes) for rank in graph.unserved(wait)}
        holders = [rank for rank in snapshot.ranks if rank.rank in circle and _has_loose_end(rank)]
    if holders:
        finding = _slow(graph, holders, ends)
        finding.message = f"{preamble}; {finding.message}"
        finding.fix += f" If it only needs longer, raise {wait.timeout_origin}."
    elif dead:
        finding = dead[0]
        finding.message += f"; {preamble}"
        if doubts := [rank.rank for rank in snapshot.ranks if _has_loose_end(rank)]:
            finding.fix += (
                f" This was not proved sooner because {agree(doubts, 'has', 'have')} a thread that can still act."
            )
    else:
        finding = _finding(graph, "slow-rank", [], [node for part in ends for node in part], [])
        finding.message = f"{preamble}; no rank of this job holds it up"
        finding.fix = f"Look at the program that was given the key. If that needs longer, raise {wait.timeout_origin}."
    covered = graph.leading_to(node for part in ends for node in part)
    return finding, [node for node in covered if isinstance(node, Actor) and node.wait]


def explain_running(snapshot: Snapshot, reason: str) -> list[Finding]:
    """Who a job that is being ended from outside was waiting for."""
    graph = WaitGraph(snapshot, [actor for actor, wait in snapshot.waiting() if wait.seconds > STALLED_AFTER])
    ends = graph.ends()
    holders = [part[0] for part in ends if _is_busy(graph, part)]
    findings = _dead_ends(graph, ends)
    for finding in findings:
        finding.fix += " This was not proved: a thread that can still act might have ended the wait."
    if holders:
        findings.append(_slow(graph, holders, [[holder] for holder in holders]))
    if not findings and (alive := [rank for rank in snapshot.ranks if not rank.is_gone]):
        sites = [site for rank in alive if _has_loose_end(rank) or rank.stopped for site in running_sites(rank)]
        sites += [wait_site(graph, actor, "cause") for actor, _ in snapshot.waiting()]
        busy = " still running, and none was held up by another"
        culprits = [rank.rank for rank in alive]
        findings.append(Finding("slow-rank", "error", None, agree(culprits, "was", "were") + busy, culprits, [], sites))
    for finding in findings[:1]:
        finding.message = f"{reason}; {finding.message}"
    return findings


def explain_failures(snapshot: Snapshot) -> list[Finding]:
    """A finding for each way in which ranks failed, earliest first. Failures that others caused get none."""
    groups: dict[object, list[RankState]] = {}
    followers = []
    failed = sorted((rank.failure.at, rank.rank, rank.failure) for rank in snapshot.ranks if rank.failure)
    for _, rank, failure in failed:
        if failure.verdict or (failure.follows is not None and snapshot.ranks[failure.follows].failure):
            followers.append(rank)
        else:
            groups.setdefault((re.sub(r"\d+", "", failure.what.splitlines()[0]), *failure.stack[-1:]), []).append(
                snapshot.ranks[rank]
            )
    graph = WaitGraph(snapshot, [actor for actor, _ in snapshot.waiting()])
    findings = [_failed(graph, sorted(ranks, key=lambda rank: rank.rank)) for ranks in groups.values()]
    for first in findings[:1]:
        first.victims = sorted({*first.victims, *followers})
    return findings


def _failed(graph: WaitGraph, ranks: list[RankState]) -> Finding:
    sites = [site for rank in ranks for site in ended_sites(rank)]
    for rank in ranks:
        if rank.failure and rank.failure.gave_up:  # so the cause may lie further on
            sites += [wait_site(graph, actor, "cause") for actor in rank.actors if actor.wait and actor.pending]
    finding = _finding(graph, "rank-failed", ranks, [], sites)
    finding.sites.sort(key=lambda site: site.rank not in finding.culprits)
    for site in finding.sites[len(sites) :]:
        site.role = "behind"
    finding.message = f"{name_ranks(finding.culprits)} {sites[0].what.splitlines()[0][:200]}"
    if len(ranks) > 1:
        finding.message = (
            finding.message.replace(" was ", " were ", 1) if sites[0].what[:4] == "was " else finding.message
        )
    finding.code = None
    finding.fix = "Mend that failure; the waits are its consequences." if finding.victims else ""
    return finding


def _dead_ends(graph: WaitGraph, ends: list[list[Node]]) -> list[Finding]:
    """The findings for ends that are ranks that have gone, or cycles."""
    gone = [node for node, *_ in ends if isinstance(node, RankState) and node.is_gone]
    findings = []
    if crashed := [rank for rank in gone if rank.phase != Phase.EXITED]:
        findings.append(_failed(graph, crashed))
    elif gone:
        findings.append(_exited(graph, gone))
    alike: dict[object, list[list[Node]]] = {}  # many ranks often make the same mistake, each in a cycle of its own
    for part in ends:
        if graph.edges[part[0]]:
            alike.setdefault(frozenset(wait.line for _, wait in _waits(part)), []).append(part)
    return findings + [_deadlock(graph, parts) for parts in alike.values()]


def _exited(graph: WaitGraph, ranks: list[RankState]) -> Finding:
    waiters = graph.waiters_of(ranks)
    last_lines = dict(wait.last_act for _, wait in _waits(waiters) if wait.last_act)
    sites = [site for rank in ranks for site in ended_sites(rank, last_lines.get(rank.rank))]
    finding = _finding(graph, "rank-exited", ranks, [], sites)
    them = "it" if len(ranks) == 1 else "them"
    finding.message = (
        f"{name_ranks(finding.culprits)} exited while "
        f"{agree((actor.rank for actor in waiters), 'still waits', 'still wait')} for {them}"
    )
    finding.fix = f"Look for an early exit, or a loop that runs fewer times, in {name_ranks(finding.culprits)}."
    finding.fix = " ".join(dict.fromkeys(wait.value_advice for _, wait in _waits(waiters))).strip() or finding.fix
    if others := {rank for _, wait in _waits(waiters) for rank in wait.expected} - {*finding.culprits}:
        finding.fix += f" Failing that, look at {name_ranks(others)}, which could also have ended the wait."
    return finding


def _deadlock(graph: WaitGraph, parts: list[list[Node]]) -> Finding:
    nodes = [node for part in parts for node in part]
    unserved = _unserved(graph, nodes)
    releases = {
        id(task): site_of(graph.snapshot.ranks[other.rank], task.line, f"has, queued behind a wait: {task.what}", other)
        for _, wait in _waits(nodes)
        for other, task in graph.queued_for(wait)
    }
    finding = _finding(graph, "deadlock", [], nodes, list(releases.values()))
    everyone = {*finding.victims}
    if unserved:
        finding.culprits = sorted({rank for _, wait in unserved for rank in graph.unserved(wait)})
        actor, wait = unserved[0]
        who = agree(
            (target.rank for actor, _ in unserved for target in graph.edges[actor] if isinstance(target, RankState)),
            "is",
            "are",
        )
        if len(unserved) == 1 and finding.culprits == [actor.rank]:
            finding.message = f"deadlock: rank {actor.rank} {wait.what}, and nobody is left to {wait.lacks}"
        elif len(unserved) == 1 or wait.all_of:
            finding.message = f"deadlock: rank {actor.rank} {wait.what}, and {who} blocked and did not {wait.lacks}"
        else:
            finding.message = f"deadlock: {who} blocked, and what the waits need was never enqueued"
        finding.fix = f"Look in {name_ranks(finding.culprits)} for a step that is missing, or comes after the wait."
    else:
        finding.culprits = sorted({node.rank for node in nodes})
        if len(finding.culprits) == len(parts):
            finding.message = f"deadlock: {agree(finding.culprits, 'waits', 'each wait')} for itself"
        else:
            finding.message = (
                f"deadlock: {name_ranks(finding.culprits)} wait for each other ({_circle(graph, parts[0])})"
            )
        finding.fix = (
            "What each wait needs is queued behind another wait. Enqueue it earlier, or on another stream; "
            "or see whether an earlier one is missing."
        )
    if advice := " ".join(filter(None, dict.fromkeys(wait.advice or wait.value_advice for _, wait in _waits(nodes)))):
        finding.fix = f"{finding.fix} {advice}" if unserved else advice
    finding.victims = sorted(everyone - {*finding.culprits})
    for rank in (graph.snapshot.ranks[culprit] for culprit in reversed(finding.culprits)):
        for actor in rank.actors:
            if actor.error:
                finding.sites.insert(0, site_of(rank, actor.error.line, actor.error.what, actor))
                finding.fix = "A task failed before this, and no synchronize has raised its error. Mend that first."
    return finding


def _slow(graph: WaitGraph, holders: Sequence[Node], ends: list[list[Node]]) -> Finding:
    ranks = graph.snapshot.ranks
    sites = [
        site
        for node in holders
        for site in (running_sites(node) if isinstance(node, RankState) else [task_site(ranks[node.rank], node)])
    ]
    cycles = [node for part in ends if graph.edges[part[0]] for node in part]
    finding = _finding(
        graph, "slow-rank", holders, [] if any(not graph.edges.get(h) for h in holders) else cycles, sites
    )
    finding.sites.sort(key=lambda site: site not in sites)
    stopped = all(ranks[rank].stopped for rank in finding.culprits)
    finding.message = agree(finding.culprits, "is", "are") + (" stopped" if stopped else " alive but late")
    if any(isinstance(holder, RankState) and holder.host_waits and not holder.stopped for holder in holders):
        finding.fix = "Other threads there are blocked. If those shown will never end the wait, this is a deadlock."
    else:
        finding.fix = f"This is no deadlock: look at what {agree(finding.culprits, 'is', 'are')} doing."
    return finding


def _finding(graph: WaitGraph, kind: str, ends: Sequence[Node], cycle: Sequence[Node], extra: list[Site]) -> Finding:
    """Blames ``ends``. The sites are the waits on them or in the ``cycle``, then ``extra``, then the waits behind."""
    known = [node for node in ends if node in graph.edges]
    near = dict.fromkeys([*(actor for actor, _ in _waits(cycle)), *graph.waiters_of(known)])
    involved = graph.leading_to(dict.fromkeys([*known, *cycle]))
    behind = sorted(
        (actor for actor, wait in _waits(involved) if actor not in near and not wait.is_relay),
        key=lambda actor: actor.rank,
    )
    sites = [wait_site(graph, actor, "cause") for actor in near if actor.wait and not actor.wait.is_relay]
    sites += [*extra, *(wait_site(graph, actor, "behind") for actor in behind)]
    culprits = {node.rank for node in ends}
    inside = set(involved)
    pairs = {
        (actor.rank, target.rank)
        for actor, wait in _waits(involved)
        for target in [target for target in graph.edges[actor] if target in inside][:8]
        if not (wait.stream and target.rank == actor.rank)
    }
    on_device = any(actor.stream is not None for actor, _ in _waits(involved))
    codes = (wait.code for _, wait in _waits(near) if wait.code)
    victims = sorted({node.rank for node in involved} - culprits)
    return Finding(
        kind,
        "error",
        next(codes, NOTIFY_TIMEOUT_CODE if on_device else None),
        "",
        sorted(culprits),
        victims,
        sites,
        "",
        sorted(pairs),
    )


def _waits(nodes: Iterable[Node]) -> list[tuple[Actor, WaitInfo]]:
    return [(node, node.wait) for node in nodes if isinstance(node, Actor) and node.wait]


def _unserved(graph: WaitGraph, nodes: Iterable[Node]) -> list[tuple[Actor, WaitInfo]]:
    """The waits for which no task is queued anywhere."""
    return [(actor, wait) for actor, wait in _waits(nodes) if graph.unserved(wait)]


def _is_busy(graph: WaitGraph, part: list[Node]) -> bool:
    """Whether an end of the graph is something that runs, rather than a cycle, a rank that has gone, or an outsider."""
    node = part[0]
    if graph.edges[node]:
        return False
    return not node.is_gone if isinstance(node, RankState) else node.wait is None or node.wait.signalled


def _all_queued(graph: WaitGraph, part: list[Node]) -> bool:
    return bool(graph.edges[part[0]]) and all(isinstance(node, Actor) for node in part)


def _has_loose_end(rank: RankState) -> bool:
    expiring = any(actor.wait and actor.wait.may_expire for actor in rank.host_waits)
    return not rank.is_gone and (rank.has_free_thread or expiring)


def _circle(graph: WaitGraph, part: list[Node]) -> str:
    """One cycle of the part, as "0 -> 1 -> 0"."""
    path: dict[Node, None] = {}
    node = part[0]
    while node not in path:
        path[node] = None
        node = graph.edges[node][0]
    ranks = [each.rank for each in [*list(path)[list(path).index(node) :], node]]
    steps = [str(rank) for index, rank in enumerate(ranks) if index == 0 or rank != ranks[index - 1]]
    return " -> ".join(steps if len(steps) <= 9 else [*steps[:4], "...", *steps[-3:]])
