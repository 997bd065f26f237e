"""A job at one moment, in terms that no particular primitive owns.

A primitive takes part in diagnosis by describing its waits as a ``WaitInfo``, and the tasks that end them in
``Actor.releases``.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from emu.evidence.strings import Line


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass
class TaskInfo:
    what: str  # "record notify 'ready'"
    line: Line | None = None
    state: str = "queued"  # or "done", "failed", "current"


@dataclass
class WaitInfo:
    what: str  # "waits on notify 'ready'"
    line: Line | None = None
    seconds: float = 0.0
    timeout: float = math.inf
    timeout_origin: str = ""  # which timeout that is, to follow "raise"
    comm: str | None = None
    code: str | None = None  # the vendor's, if not that of a notify timeout
    advice: str = ""  # for a deadlock that it is part of
    value_advice: str = ""  # what the value that it sees says, whoever is blamed
    signalled: bool = False  # it has what it needs, and is about to go on
    is_relay: bool = False  # a launch's, for a block whose own wait says more
    is_held: bool = False  # on purpose, by a seeded schedule
    may_expire: bool = False  # a host wait with the caller's timeout, after which the thread goes on
    fails_with_stream: bool = False  # it ends, with the error, when the stream that it waits for fails

    # Who can end it. At most one of stream, all_of and any_of is set.
    stream: tuple[int, int] | None = None  # a rank, and one of its streams
    all_of: frozenset[int] = frozenset()
    any_of: frozenset[int] = frozenset()  # every rank that has the means, or could still get them
    outsiders: bool = False  # so might a process outside the job

    # Who should: the streams that have a task for it queued, or else these ranks.
    resource: int = 0
    expected: frozenset[int] = frozenset()
    lacks: str = ""  # what they have not done: "record it"
    facts: list[str] = field(default_factory=list)
    last_act: tuple[int, Line | None] | None = None  # the rank that last did it, and where


@dataclass(eq=False)
class Actor:
    """A stream, or a host thread that is in a wait."""

    rank: int
    slot: int = 0
    turn: int = 0
    stream: int | None = None
    name: str = ""
    block: tuple[int, int] | None = None  # if it runs a block of kernels: the stream that launches them, and which
    device: int | None = None
    thread: int = 0
    wait: WaitInfo | None = None
    pending: int = 0  # unfinished tasks, the current one included
    finished: int = 0
    has_callback: bool = False  # among them, which may enqueue anything
    error: TaskInfo | None = None  # a failure that the program has not been told of
    tasks: list[TaskInfo] = field(default_factory=list)  # the last few finished, the current, and the next few
    releases: dict[int, TaskInfo] = field(default_factory=dict)  # its first queued task for each resource

    @property
    def label(self) -> str:
        if self.stream is None:
            return "host"
        if self.block:
            return "stream {} block {}".format(*self.block)
        return f"stream {self.stream}" + (f" {self.name!r}" if self.name else "")

    @property
    def is_running(self) -> bool:
        return self.wait is None and self.pending > 0

    @property
    def current(self) -> TaskInfo | None:
        return next((task for task in self.tasks if task.state == "current"), None)


@dataclass
class ThreadInfo:
    ident: int
    name: str
    is_main: bool
    is_free: bool  # it runs the program's code, or is blocked on something other than the emulator
    stack: list[Frame]  # outermost first, without the emulator's frames
    blocked_in: str = ""  # what the kernel says, if it sleeps outside the emulator
    is_native: bool = False  # it runs compiled code, and its stack is only its last call of the emulator


@dataclass
class Failure:
    """Why a rank failed."""

    what: str  # "raised ValueError: no"
    status: int = 1  # for the launcher to exit with
    at: int = 0
    stack: list[Frame] = field(default_factory=list)
    task: tuple[int, int, Line | None] | None = None  # device, stream and line of the task that failed
    verdict: str = ""  # the verdict whose error this is
    gave_up: bool = False  # a host wait for a stream timed out
    follows: int | None = None  # the rank whose end caused it
    last_error: TaskInfo | None = None  # the last call that returned it an error code


class Phase(Enum):
    STARTING = "starting"  # it has not joined yet
    ALIVE = "alive"
    EXITED = "exited"
    FAILED = "failed"
    VANISHED = "vanished"  # gone without a word, and nobody has its exit status


@dataclass(eq=False)
class RankState:
    rank: int
    phase: Phase = Phase.ALIVE
    pid: int | None = None
    actors: list[Actor] = field(default_factory=list)
    steady: bool = True  # its board did not change while the snapshot was taken
    has_free_thread: bool = False  # true unless known to be false
    stopped: bool = False
    answers: bool = True  # false if its Python could not be asked for its stacks
    threads: list[ThreadInfo] = field(default_factory=list)
    ended_ago: float = 0.0
    status_pending: bool = False  # the launcher is about to learn its exit status
    failure: Failure | None = None
    usage: dict[int, tuple[int, int]] = field(default_factory=dict)  # bytes and notifies, by device

    @property
    def is_gone(self) -> bool:
        return self.phase not in (Phase.STARTING, Phase.ALIVE)

    @property
    def host_waits(self) -> list[Actor]:
        return [actor for actor in self.actors if actor.stream is None and actor.wait]


@dataclass
class Snapshot:
    ranks: list[RankState]

    def waiting(self) -> Iterator[tuple[Actor, WaitInfo]]:
        for rank in self.ranks:
            if not rank.is_gone:
                yield from ((actor, actor.wait) for actor in rank.actors if actor.wait)

    def stream(self, rank: int, stream: int) -> Actor | None:
        return next((actor for actor in self.ranks[rank].actors if actor.stream == stream), None)
