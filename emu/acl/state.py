"""What the vendor's runtime remembers in a process: handles, contexts and their streams."""

import itertools
import math
import threading
from typing import TypeVar

from emu.acl.failures import null
from emu.acl.pointers import Pointers
from emu.core.prompter import ThreadSelection
from emu.errors import AclCode, EmuError
from emu.runtime import api
from emu.runtime.device import Device
from emu.stream.stream import Stream

T = TypeVar("T")
FROM_A2 = ("910B", "910_93", "950")
_handles = itertools.count(0x7EE0_0000_0010, 16)  # never reused, so a dead one cannot come back to life


class _Current(ThreadSelection):
    context: "AclContext | None" = None


class AclRuntime:
    """One for each rank."""

    def __init__(self) -> None:
        self.rank = api.current()
        self.rank_context = self.rank.rank_context
        self.soc = self.rank_context.job.topology.soc
        self.lock = threading.RLock()  # never held across a wait
        self.current = _Current()
        self.inits = 0
        self.finalized = False
        self.defaults: dict[int, AclContext] = {}  # by physical device
        self.peers: set[tuple[int, int]] = set()  # the first has access to the second
        self.pointers = Pointers()
        self.event_timeout = math.inf
        self.kernel_timeout: float | None = None
        self.objects: dict[int, object] = {}

    def add(self, thing: object) -> int:
        handle = next(_handles)
        self.objects[handle] = thing
        return handle

    def get(self, handle: int, kind: type[T], what: str) -> T:
        thing = self.objects.get(handle)
        if isinstance(thing, kind):
            return thing
        if not handle:
            raise null(f"the {what}")
        raise EmuError(f"{handle:#x} is no {what} of this process, or was destroyed", AclCode.INVALID_HANDLE)

    def remove(self, handle: int) -> None:
        if self.objects.pop(handle, None) is None:
            raise EmuError(f"another thread has just destroyed {handle:#x}", AclCode.INVALID_HANDLE)

    def context(self) -> "AclContext":
        """This thread's. Its device becomes the core's current one."""
        context = self.current.context
        if context is None or context.handle not in self.objects:
            problem = "has none" if context is None else "had one, which was destroyed or reset"
            raise EmuError(
                f"this call needs a context, and this thread {problem}; set a device first", AclCode.CONTEXT_NULL
            )
        self.rank_context.thread.device = context.device.physical_id
        return context

    def queue(self, handle: int) -> "AclStream":
        """A stream of any context; 0 is the current one's default."""
        return self.get(handle, AclStream, "stream") if handle else self.context().default

    def stream(self, handle: int) -> Stream:
        """A stream to enqueue on."""
        context, queue = self.context(), self.queue(handle)
        if queue.context is not context:
            raise EmuError(f"{queue.stream.executor} is not of this thread's current context", AclCode.STREAM_CONTEXT)
        context.check()
        return queue.stream

    def require(self, socs: tuple[str, ...], what: str) -> None:
        if self.soc not in socs:
            message = f"the {self.soc} has no {what}; --soc or EMU_SOC selects one of {', '.join(socs)}"
            raise EmuError(message, AclCode.FEATURE_NOT_SUPPORT)


def runtime() -> AclRuntime:
    return api.current().rank_context.part(AclRuntime)


class AclContext:
    def __init__(self, owner: AclRuntime, device: Device, logical_id: int, *, is_default: bool) -> None:
        self.owner, self.device, self.logical_id, self.is_default = owner, device, logical_id, is_default
        self.references = 0
        self.queues: dict[int, AclStream] = {}
        self.stops = False  # on failure
        self.error: EmuError | None = None  # the one that stopped it
        self.default_stream: AclStream | None = None
        self.handle = owner.add(self)

    @property
    def default(self) -> "AclStream":
        with self.owner.lock:
            if self.default_stream is None:
                self.default_stream = AclStream(self, "default")
            return self.default_stream

    def check(self) -> None:
        if self.error:
            for queue in list(self.queues.values()):  # so that the program counts as having been told
                queue.stream.executor.error_was_raised = True
            raise self.error

    def on_failure(self, error: EmuError) -> None:
        """Called by a stream's worker."""
        if self.stops and self.error is None and error.code != AclCode.STREAM_ABORT:
            self.error = error
            for queue in list(self.queues.values()):
                queue.stream.executor.drop_tasks(error)

    def destroy(self) -> None:
        """Wait for its streams, and end them."""
        self.owner.remove(self.handle)
        errors = []
        for queue in list(self.queues.values()):
            try:
                queue.destroy(force=False)
            except EmuError as error:
                errors.append(error)
        if errors:
            raise errors[0]


class AclStream:
    """A stream, with what ACL adds to it."""

    def __init__(self, context: AclContext, name: str | None = None, priority: int = 0, flags: int = 0) -> None:
        self.context, self.priority, self.flags = context, priority, flags
        self.stops = False
        self.aborts = 0
        self.subscriber: object = None  # what stands for the thread that runs its callbacks
        with context.device.device_context.selected():
            self.stream = context.device.stream(name)
        self.stream.executor.on_failure = context.on_failure
        self.handle = context.owner.add(self)
        context.queues[self.handle] = self

    def destroy(self, *, force: bool) -> None:
        context = self.context
        try:
            with context.device.device_context.selected():
                self.stream.destroy(force or bool(context.error))
        except EmuError:
            if not force:  # else a host function is still running, and the thread will end when that returns
                raise
        finally:
            if self.stream.executor.closed:
                context.queues.pop(self.handle, None)
                context.owner.objects.pop(self.handle, None)


def host_timeout(milliseconds: int) -> float:
    if milliseconds == 0 or milliseconds < -1:
        raise EmuError(f"a timeout is milliseconds above 0, or -1 for never, not {milliseconds}")
    return math.inf if milliseconds == -1 else milliseconds / 1000


def device_timeout(seconds: int) -> float:
    return math.inf if seconds in (0, 0xFFFFFFFF) else seconds
