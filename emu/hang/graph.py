"""The wait-for graph: not who could end each wait, as in the proof, but who was meant to."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from emu.evidence.snapshot import Actor, RankState, Snapshot, TaskInfo, WaitInfo

Node = Actor | RankState
Component = list[Node]  # strongly connected: a single node, or nodes that all wait for each other


class QueuedRelease(NamedTuple):
    """A task that would end a wait, and the stream on which it is queued."""

    actor: Actor
    task: TaskInfo


class WaitGraph:
    """What the ``roots`` wait for, and so on, through the nodes that ``keep`` accepts.

    A wait leads to a stream or to a rank, and a rank to its blocked threads. ``edges`` maps each node to those that it
    waits for. The graph never changes once it is built, and belongs to the thread that owns its snapshot.
    """

    def __init__(self, snapshot: Snapshot, roots: Iterable[Actor], keep: Callable[[Node], bool] = lambda _: True):
        self.snapshot = snapshot
        self._queued: dict[int, list[Actor]] = collections.defaultdict(list)
        for rank in snapshot.ranks:
            if rank.is_gone:
                continue
            for actor in rank.actors:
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

    def queued_for(self, wait: WaitInfo) -> list[QueuedRelease]:
        return [QueuedRelease(actor, actor.releases[wait.resource]) for actor in self._queued.get(wait.resource, ())]

    def unserved(self, wait: WaitInfo) -> frozenset[int]:
        """The ranks that should end a wait, but have no task queued that would."""
        queued = {actor.rank for actor in self._queued.get(wait.resource, ())}
        if queued and not wait.all_of:  # one release is enough
            return frozenset()
        return wait.expected - queued

    def _targets(self, node: Node) -> list[Node]:
        return _targets_of_rank(node) if isinstance(node, RankState) else self._targets_of_actor(node)

    def _targets_of_actor(self, actor: Actor) -> list[Node]:
        ranks = self.snapshot.ranks
        own_rank = ranks[actor.rank]
        wait = actor.wait
        if own_rank.stopped or (wait and not own_rank.answers):
            return [own_rank]
        if wait is None:
            return []
        if wait.signalled:  # yet the waiter has not moved: a stopped rank may hold the lock that it needs
            return [rank for rank in ranks if rank.stopped]
        if wait.stream:
            owner = ranks[wait.stream.rank]
            stream = self.snapshot.stream(wait.stream)
            return [owner] if owner.is_gone or stream is None else [stream]
        queued: list[Node] = [release.actor for release in self.queued_for(wait)]
        meant = [ranks[rank] for rank in sorted(wait.all_of or wait.expected)]
        last = wait.last_signal
        if last and last.rank in wait.expected and not ranks[last.rank].is_gone:
            # The last signaller is still there, so the ranks that have exited have more likely just done their part.
            meant = [rank for rank in meant if not rank.is_gone]
        if wait.all_of:
            served = {node.rank for node in queued}
            return [*queued, *(rank for rank in meant if rank.rank not in served)]
        return queued or [*meant]

    def sinks(self) -> list[Component]:
        """The components that wait for nothing outside themselves. Every chain of waits ends in one.

        The components are found by Kosaraju's algorithm.
        """
        sinks = []
        assigned: set[Node] = set()
        for start in reversed(self._postorder()):
            if start not in assigned:
                component = self.leading_to([start], avoiding=assigned)
                assigned.update(component)
                inside = set(component)
                if all(inside.issuperset(self.edges[node]) for node in component):
                    sinks.append(sorted(component, key=_sort_key))
        return sorted(sinks, key=lambda sink: _sort_key(sink[0]))

    def is_cycle(self, sink: Component) -> bool:
        """Whether a sink is a cycle of waits, and not a single node that waits for nothing."""
        return bool(self.edges[sink[0]])

    def _postorder(self) -> list[Node]:
        """A depth-first search. It does not recurse, since a chain can be a thousand ranks long."""
        order: list[Node] = []
        seen: set[Node] = set()
        for start in self.edges:
            if start in seen:
                continue
            seen.add(start)
            path = [(start, iter(self.edges[start]))]
            while path:
                node, targets = path[-1]
                following = next((target for target in targets if target not in seen), None)
                if following is None:
                    path.pop()
                    order.append(node)
                else:
                    seen.add(following)
                    path.append((following, iter(self.edges[following])))
        return order

    def leading_to(self, nodes: Iterable[Node], avoiding: Container[Node] = ()) -> list[Node]:
        """The nodes, and all that wait for them, nearest first."""
        found = list(nodes)
        seen = set(found)
        for node in found:
            for source in self._sources[node]:
                if source not in seen and source not in avoiding:
                    seen.add(source)
                    found.append(source)
        return found

    def waiters_of(self, nodes: Iterable[Node]) -> list[Actor]:
        """The actors that wait directly for one of the nodes."""
        sources = {source for node in nodes for source in self._sources[node] if isinstance(source, Actor)}
        return sorted(sources, key=_sort_key)


def _targets_of_rank(rank: RankState) -> list[Node]:
    """What keeps a rank from enqueueing more: its blocked threads, and streams whose callbacks have yet to run."""
    main_runs = any(thread.is_main and thread.is_free and not thread.is_parked for thread in rank.threads)
    if rank.is_gone or rank.stopped or main_runs or not rank.answers:
        return []
    if not rank.host_waits:  # if its threads are all parked, only a task can wake one
        return [actor for actor in rank.actors if actor.wait and not rank.has_free_thread]
    return [*rank.host_waits, *(actor for actor in rank.actors if actor.has_callback)]


def _sort_key(node: Node) -> tuple[int, float, int]:
    """By rank; within a rank, the rank itself, then its streams, then its host threads."""
    if isinstance(node, RankState):
        return node.rank, -1, 0
    return node.rank, float("inf") if node.stream is None else node.stream, node.slot
