"""The wait-for graph: not who could end each wait, as in the proof, but who was meant to."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable

from emu.evidence.snapshot import Actor, RankState, Snapshot, TaskInfo, WaitInfo

Node = Actor | RankState


class WaitGraph:
    """What the ``roots`` wait for, and so on. A wait leads to a stream, or to a rank; a rank to its blocked threads."""

    def __init__(self, snapshot: Snapshot, roots: Iterable[Actor], keep: Callable[[Node], bool] = lambda _: True):
        self.snapshot = snapshot
        self._queued: dict[int, list[Actor]] = collections.defaultdict(list)
        for rank in snapshot.ranks:
            for actor in () if rank.is_gone else rank.actors:
                for resource in actor.releases:
                    self._queued[resource].append(actor)
        self.edges: dict[Node, list[Node]] = {}
        frontier: list[Node] = list(roots)
        while frontier:
            node = frontier.pop()
            if node not in self.edges:
                self.edges[node] = [target for target in self._targets(node) if keep(target)]
                frontier += self.edges[node]
        self._sources: dict[Node, list[Node]] = {node: [] for node in self.edges}
        for node, targets in self.edges.items():
            for target in targets:
                self._sources[target].append(node)

    def queued_for(self, wait: WaitInfo) -> list[tuple[Actor, TaskInfo]]:
        return [(actor, actor.releases[wait.resource]) for actor in self._queued.get(wait.resource, ())]

    def unserved(self, wait: WaitInfo) -> frozenset[int]:
        """The ranks that should end a wait, but have no task queued that would."""
        queued = {actor.rank for actor in self._queued.get(wait.resource, ())}
        return wait.expected - queued if wait.all_of or not queued else frozenset()

    def _targets(self, node: Node) -> list[Node]:
        ranks = self.snapshot.ranks
        if isinstance(node, RankState):
            main_runs = any(thread.is_main and thread.is_free for thread in node.threads)
            if node.is_gone or node.stopped or main_runs or not node.answers:
                return []
            return [*node.host_waits, *(actor for actor in node.actors if actor.has_callback and node.host_waits)]
        wait, own = node.wait, ranks[node.rank]
        if own.stopped or (wait and not own.answers):
            return [own]
        if wait is None:
            return []
        if wait.signalled:  # yet it has not moved: a stopped rank may hold the lock that it needs
            return [rank for rank in ranks if rank.stopped]
        if wait.stream:
            rank = ranks[wait.stream[0]]
            return [rank if rank.is_gone else self.snapshot.stream(*wait.stream) or rank]
        queued: list[Node] = [actor for actor, _ in self.queued_for(wait)]
        meant = [ranks[rank] for rank in sorted(wait.all_of or wait.expected)]
        if wait.last_act and wait.last_act[0] in wait.expected and not ranks[wait.last_act[0]].is_gone:
            meant = [rank for rank in meant if not rank.is_gone]  # those have more likely just finished their part
        if wait.all_of:
            served = {actor.rank for actor in queued}
            return [*queued, *(rank for rank in meant if rank.rank not in served)]
        return queued or [*meant]

    def ends(self) -> list[list[Node]]:
        """The strongly connected parts that wait for nothing outside themselves: single nodes, and cycles."""
        order: list[Node] = []
        seen: set[Node] = set()
        for start in self.edges:
            if start in seen:
                continue
            seen.add(start)
            path = [(start, iter(self.edges[start]))]
            while path:
                following = next((node for node in path[-1][1] if node not in seen), None)
                if following is None:
                    order.append(path.pop()[0])
                else:
                    seen.add(following)
                    path.append((following, iter(self.edges[following])))
        parts = []
        placed: set[Node] = set()
        for start in reversed(order):
            if start not in placed:
                part = self.leading_to([start], avoiding=placed)
                placed.update(part)
                inside = set(part)
                if all(inside.issuperset(self.edges[node]) for node in part):
                    parts.append(sorted(part, key=_sort_key))
        return sorted(parts, key=lambda part: _sort_key(part[0]))

    def leading_to(self, nodes: Iterable[Node], avoiding: set[Node] | None = None) -> list[Node]:
        """The nodes, and all that wait for them, nearest first."""
        found = list(nodes)
        seen = set(found)
        for node in found:
            for source in self._sources[node]:
                if source not in seen and not (avoiding and source in avoiding):
                    seen.add(source)
                    found.append(source)
        return found

    def waiters_of(self, nodes: Iterable[Node]) -> list[Actor]:
        sources = {source for node in nodes for source in self._sources[node] if isinstance(source, Actor)}
        return sorted(sources, key=_sort_key)


def _sort_key(node: Node) -> tuple[int, float, int]:
    if isinstance(node, RankState):
        return node.rank, -1, 0
    return node.rank, float("inf") if node.stream is None else node.stream, node.slot
