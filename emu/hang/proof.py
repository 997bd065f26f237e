"""Which waits can never end.

The proof errs only towards "can": a rank in which anything can still run is taken to be able to do everything that the
rank has the means for, because host code, kernels and callbacks can all enqueue new work. The one thing that it
cannot do is to overtake a collective, a send or a receive that it has already queued, since those are matched in order.
"""

from __future__ import annotations

from typing import NamedTuple

from emu.evidence.snapshot import Actor, Phase, RankState, Snapshot, WaitInfo


class Proof(NamedTuple):
    stuck: list[Actor]  # the actors whose waits can never end
    live: set[int]  # the ranks that can still act


def prove(snapshot: Snapshot) -> Proof:
    """Take every wait for stuck, and free each one that a live rank could end, until no more can be freed."""
    live = {rank.rank for rank in snapshot.ranks if _acts_now(rank)}
    stuck = dict(snapshot.waiting())
    # After a timeout of its own, a host may cancel any of its streams.
    may_cancel = {actor.rank for actor, wait in stuck.items() if wait.may_expire}
    has_children = any(rank.has_children for rank in snapshot.ranks)
    signalled_by_peers = {rank.rank for rank in snapshot.ranks if rank.takes_signals}
    releasers: dict[int, list[Actor]] = {}  # the waiters behind which a task for each resource is queued
    for actor in stuck:
        for resource in actor.releases:
            releasers.setdefault(resource, []).append(actor)

    def can_end(actor: Actor, wait: WaitInfo) -> bool:
        if wait.signalled or wait.is_due or actor.rank in may_cancel or not actor.steady:
            return True
        if wait.is_in_order and any(other in stuck for other in releasers.get(wait.resource, ())):
            return False
        if wait.outsiders or (wait.admits_children and has_children):
            return True
        if wait.stream:
            return not snapshot.ranks[wait.stream.rank].is_gone and snapshot.stream(wait.stream) not in stuck
        if wait.all_of:
            return wait.all_of <= live
        return not wait.any_of.isdisjoint(live)

    progressed = True
    while progressed:
        progressed = False
        if live:
            live |= signalled_by_peers
        for actor, wait in list(stuck.items()):
            if can_end(actor, wait):
                del stuck[actor]
                live.add(actor.rank)
                progressed = True
    return Proof(list(stuck), live)


def first_to_fail(snapshot: Snapshot, proof: Proof) -> list[Actor]:
    """The stuck waits for ranks that have ended, or else all. Once those have failed, the rest may be able to end."""
    gone = {rank.rank for rank in snapshot.ranks if rank.is_gone}

    def awaits_the_dead(actor: Actor, wait: WaitInfo) -> bool:
        if wait.all_of:
            return not gone.isdisjoint(wait.all_of)
        others = wait.any_of - {actor.rank}
        return bool(others) and others <= gone

    return [actor for actor in proof.stuck if actor.wait and awaits_the_dead(actor, actor.wait)] or proof.stuck


def _acts_now(rank: RankState) -> bool:
    if rank.phase == Phase.STARTING or not rank.steady:
        return True
    return not rank.is_gone and (rank.has_free_thread or any(actor.is_running for actor in rank.actors))
