"""A core's pipes, as ``--check`` sees them. Instructions really run one by one, in the order of their issue.

Each pipe is an actor in the sync trace. The scalar unit issues all instructions, so they follow what it has done or
waited for. A flag goes out through MTE3, but may overtake the copies that are still in that pipe; so flags have an
actor of their own, which comes after only what MTE3 has been made to wait for.
"""

import contextlib
from collections.abc import Iterator

from emu.errors import EmuError
from emu.evidence.sync_trace import SyncTrace
from emu.stream.executor import StreamExecutor

PIPES = ("S", "V", "MTE2", "MTE3")
FLAGS = "MTE3, flags"
_ACTOR_STRIDE = 1 << 32


def checked_pipe(name: str, *others: str) -> str:
    pipe = str(name).upper().removeprefix("PIPE_")
    if pipe not in (*PIPES, *others):
        raise EmuError(f"a pipe is one of {', '.join((*PIPES, *others))}, not {name!r:.60}")
    return pipe


class Pipes:
    """The order among one core's pipes. Only the block's thread touches it."""

    def __init__(self, sync_trace: SyncTrace, executor: StreamExecutor) -> None:
        self._sync_trace = sync_trace
        self._actors = {pipe: executor.id + at * _ACTOR_STRIDE for at, pipe in enumerate((*PIPES, FLAGS))}
        self._busy: set[str] = set()  # with work that the scalar unit has not waited for
        self._issued_at: dict[str, int] = {}
        self._progress = 0  # of the scalar unit, in versions of the sync trace
        self._version = -1
        for pipe, actor in self._actors.items():
            label = f"block {executor.block}"
            if pipe != "S":
                label += f" ({pipe.partition(',')[0]})"
            sync_trace.created(0, "pipe", actor, label, executor.device_context.device)

    @contextlib.contextmanager
    def on(self, pipe: str) -> Iterator[SyncTrace]:
        """Events in the block are that pipe's."""
        sync_trace = self._sync_trace
        thread = sync_trace.thread
        if pipe == "S":
            yield sync_trace
            return
        if thread.version != self._version:
            self._progress += 1
        self._busy.add(pipe)
        thread.actor = self._actors[pipe]
        try:
            if self._issued_at.get(pipe) != self._progress:
                self._issued_at[pipe] = self._progress
                sync_trace.join(self._actors["S"])
            yield sync_trace
        finally:
            thread.actor = self._actors["S"]
            self._version = thread.version

    def order(self, first: str, then: str) -> None:
        """What is issued on ``then`` from now on waits for what ``first`` has been given so far."""
        for earlier in _with_flags(first):
            if earlier not in self._busy:
                continue
            for later in _with_flags(then):
                if later != earlier:
                    with self.on(later) as sync_trace:
                        sync_trace.join(self._actors[earlier])
            if then == "S":
                self._busy.discard(earlier)

    def drain(self) -> None:
        for pipe in PIPES[1:]:
            self.order(pipe, "S")


def _with_flags(pipe: str) -> tuple[str, ...]:
    return (pipe, FLAGS) if pipe == "MTE3" else (pipe,)
