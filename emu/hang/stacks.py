"""What a rank's own threads are doing: found out inside the rank, and asked for from outside."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from emu.core.rank_context import RankContext
from emu.evidence import symbols
from emu.evidence.snapshot import Frame, Phase, RankState, Snapshot, ThreadInfo
from emu.evidence.strings import PACKAGE_DIR, absolute
from emu.evidence.wait_table import WaitTableCopy
from emu.hang.native import NativeProgram
from emu.ipc import files
from emu.ipc.names import Uid
from emu.ipc.parking import post_semaphore
from emu.job.job import Job, Row, Shared, pid_namespace
from emu.stream.worker import EmulatorThread

_DUMP_SIGNAL = signal.SIGURG  # ignored by default, so it cannot kill a rank that has lost the handler
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_DUMPED_ADDRESS = re.compile(r"^  at (.*)$", re.MULTILINE)  # as the C library writes it
_FRAMES_KEPT = 64
_STARTERS = (os.path.join(PACKAGE_DIR, "launch"), os.path.join(PACKAGE_DIR, "testing", "server.py"))
# Frames that only lead up to the program's own.
_SCAFFOLDING = re.compile(r"/(threading|runpy)\.py$|^<frozen runpy>$|/(_pytest|pluggy|unittest)/")
_ANSWER_WITHIN, _DUMP_WITHIN = 0.3, 0.2

Nap = Callable[[float], object]


# Inside the rank.


def current_frames() -> dict[int, FrameType]:
    """Before Python 3.12, a collection inside ``sys._current_frames`` can deadlock on the lock that it holds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def free_threads(wait_table: WaitTableCopy, frames: dict[int, FrameType], bystanders: Iterable[int]) -> set[int]:
    """The program's threads that are neither in a wait of ours, nor merely joining another thread."""
    threads = {thread.ident: thread for thread in threading.enumerate()}
    ours = {ident for ident, thread in threads.items() if isinstance(thread, EmulatorThread)}
    waiting = {slot.owner.thread for slot in wait_table.slots if slot.owner and slot.wait}
    free = set()
    for ident in (frames.keys() | threads.keys()) - ours - set(bystanders):
        frame = frames.get(ident or 0)
        if frame is None:  # about to start; or a foreign thread that threading still remembers
            if ident is None:
                free.add(0)
        elif ident in waiting:
            if not frame.f_code.co_filename.startswith(PACKAGE_DIR):  # a signal handler runs inside the wait
                free.add(ident)
        elif not _only_joins(frame, frames):
            free.add(ident or 0)
    return free


def _only_joins(frame: FrameType | None, frames: dict[int, FrameType]) -> bool:
    while frame and frame.f_code.co_filename == threading.__file__:
        if frame.f_code.co_name == "join":
            variables = frame.f_locals
            return variables["timeout"] is None and variables["self"].ident in frames
        if frame.f_code.co_name == "_shutdown":
            others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
            return any(not thread.daemon and thread.ident in frames for thread in others)
        frame = frame.f_back
    return False


def users_frames(frames: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    """Of frames from the outermost in, those of the program."""
    return _trimmed(Frame(absolute(frame.f_code.co_filename), line, frame.f_code.co_name) for frame, line in frames)


def _trimmed(frames: Iterable[Frame]) -> list[Frame]:
    kept: list[Frame] = []
    for frame in frames:
        if frame.file.startswith(_STARTERS):
            kept.clear()  # what came before is the launcher's
        elif not frame.file.startswith(PACKAGE_DIR) and (kept or not _SCAFFOLDING.search(frame.file)):
            kept.append(frame)
    return kept[-_FRAMES_KEPT:]


def publish_stacks(
    rank_context: RankContext, frames: dict[int, FrameType], free: set[int], natives: dict[int, str]
) -> None:
    threads = {thread.ident: thread for thread in threading.enumerate()}
    listed = [_native_thread(tid, 0, address, is_free=True) for tid, address in natives.items()]
    for ident, frame in frames.items():
        thread = threads.get(ident)
        if (caller := NativeProgram.callers.get(ident)) and caller.address and not isinstance(thread, EmulatorThread):
            listed.append(_native_thread(caller.tid, ident, caller.address, is_free=ident in free))
            continue
        stack = users_frames(reversed(list(traceback.walk_stack(frame))))
        name, tid = (thread.name, thread.native_id) if thread else (str(ident), None)
        is_main = thread is threading.main_thread()  # whose native_id a fork leaves stale
        listed.append((os.getpid() if is_main else tid, ident, name, is_main, ident in free, stack))
    files.write(rank_context.job.file(f"stacks-{rank_context.rank}"), json.dumps(listed).encode() + b"\n", 0)


def _native_thread(tid: int, ident: int, address: str, *, is_free: bool) -> tuple[object, ...]:
    """Only a signal could get its stack, and that would cut its sleeps short. Its last call stands in."""
    return tid, ident, str(tid), tid == os.getpid(), is_free, [Frame(address, 0, "")] * bool(address)


def open_dump(rank_context: RankContext) -> int:
    return files.open_fd(rank_context.job.file(f"dump-{rank_context.rank}"), os.O_CREAT)


def arm_dumps(rank_context: RankContext) -> None:
    """Have the stack written, without the GIL's help, on a crash and on request."""
    fd = open_dump(rank_context)
    # Only the signalled thread's stack: to walk another's while it runs could crash the rank.
    if signal.getsignal(_DUMP_SIGNAL) == signal.SIG_DFL:
        faulthandler.register(_DUMP_SIGNAL, fd, all_threads=False)
    if not faulthandler.is_enabled():
        faulthandler.enable(fd, all_threads=False)
        os.register_at_fork(after_in_child=faulthandler.disable)


# From outside.


def wake_agent(job: Job, rank: int) -> None:
    if serial := job.row(rank)[Row.AGENT]:
        post_semaphore(Uid(job.id, rank, serial))


def dumped_stack(job: Job, rank: int, *, fatal: bool = False, offset: int = 0) -> list[Frame]:
    text = files.read(job.file(f"dump-{rank}"), offset).decode(errors="replace")
    if fatal:
        text = text.partition("Fatal ")[2]
    if addresses := _DUMPED_ADDRESS.findall(text):
        frames = (Frame(*symbols.look_up(address, addresses)) for address in reversed(addresses))
        return [frame for frame in frames if frame.line and os.path.isfile(frame.file)]
    found = _DUMPED_FRAME.findall(text)
    return _trimmed(Frame(file, int(line), function) for file, line, function in reversed(found))


def ask_for_stacks(job: Job, nap: Nap) -> int:
    """Have every rank's monitor count and list its threads. Returns the request, for ``add_stacks``."""
    request = job.words[Shared.STACK_REQUEST] = time.monotonic_ns()
    silent = [rank for rank in range(job.size) if job.is_alive(rank)]
    for rank in silent:
        wake_agent(job, rank)
    deadline = time.monotonic() + _ANSWER_WITHIN + job.size / 500
    while silent and time.monotonic() < deadline:
        nap(0.01)
        silent = [
            rank
            for rank in silent
            if job.row(rank)[Row.STACK_ANSWER] < request and job.is_alive(rank) and not _is_stopped(job, rank)
        ]
    return request


def add_stacks(job: Job, snapshot: Snapshot, request: int, nap: Nap, *, may_signal: bool = True) -> None:
    mute = []
    for rank in snapshot.ranks:
        rank.stopped = not rank.is_gone and _is_stopped(job, rank.rank)
        if rank.phase == Phase.ALIVE and not rank.stopped:
            rank.answers = job.row(rank.rank)[Row.STACK_ANSWER] >= request
            if rank.answers:
                _read_stacks(job, rank)
            elif may_signal and job.row(rank.rank)[Row.AGENT]:
                mute.append(rank)
    _dump_stacks(job, mute, nap)


def _read_stacks(job: Job, rank: RankState) -> None:
    pid = _pid(job, rank.rank)
    with contextlib.suppress(ValueError):  # being rewritten for a newer request
        for tid, ident, name, is_main, is_free, stack in json.loads(
            files.read(job.file(f"stacks-{rank.rank}")).partition(b"\n")[0]
        ):
            blocked_in = _blocked_in(pid, tid) if is_free and pid and tid else ""
            thread = ThreadInfo(ident, name, is_main, is_free, [Frame(*frame) for frame in stack], blocked_in)
            if thread.stack and not thread.stack[0].line:
                thread.stack, thread.is_native = [Frame(*symbols.look_up(thread.stack[0].file))], True
            rank.threads.append(thread)


def _dump_stacks(job: Job, ranks: list[RankState], nap: Nap) -> None:
    offsets = {}
    for rank in ranks:
        if (pid := _pid(job, rank.rank)) and job.is_alive(rank.rank):
            offsets[rank] = len(files.read(job.file(f"dump-{rank.rank}")))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, _DUMP_SIGNAL)
    deadline = time.monotonic() + _DUMP_WITHIN
    while offsets and time.monotonic() < deadline:
        nap(0.02)
        for rank, offset in list(offsets.items()):
            if stack := dumped_stack(job, rank.rank, offset=offset):
                rank.threads = [ThreadInfo(0, "MainThread", True, True, stack)]
                del offsets[rank]


def _pid(job: Job, rank: int) -> int:
    """The rank's pid, or 0 if it would mean another process here."""
    row = job.row(rank)
    if not row[Row.PID]:
        return row[Row.CHILD_PID] if job.launcher_pid == os.getpid() else 0
    return row[Row.PID] if row[Row.PID_NAMESPACE] == pid_namespace() else 0


def _proc(path: str) -> str:
    try:
        with open(f"/proc/{path}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _state(path: str) -> str:
    return _proc(f"{path}/stat").rpartition(") ")[2][:1]


def _is_stopped(job: Job, rank: int) -> bool:
    return _state(str(_pid(job, rank))) in ("T", "t")


def _blocked_in(pid: int, tid: int) -> str:
    if _state(f"{pid}/task/{tid}") not in ("S", "D"):
        return ""
    where = _proc(f"{pid}/task/{tid}/wchan").strip("0")
    for mark, meaning in (
        ("pipe", "on a pipe"),
        ("sleep", "sleeping"),
        ("tty", "on the terminal"),
        ("futex", "on a lock or the GIL"),
    ):
        if mark in where:
            return meaning
    return f"in the kernel's {where}" if where else "in a system call"
