"""Taking over Python's automatic garbage collection, so that it can be done at safe points.

The interpreter's first threshold is moved out of reach. ``gc.get_threshold`` and ``gc.set_threshold`` go on showing
and taking the program's own, and ``gc.disable`` is obeyed.

Safe points come less often than the interpreter's own collections, and miss the moments at which many short-lived
objects exist. A few large arrays in cycles could then fill the machine. So growth of the process's memory also makes a
collection due.
"""

import contextlib
import functools
import gc
import math
import operator
import resource
import sys

from emu.ipc import libc

_MEMORY_STEP = 32 << 20  # bytes; a larger process may grow by a quarter between two collections
_OUT_OF_REACH = 2**31 - 1
_get_threshold = gc.get_threshold
_set_threshold = gc.set_threshold


class Collector:
    """Decides when to collect, and which generation, as the interpreter would. The process has one.

    Any thread may use it. A race between two can only move a collection by a little.
    """

    def __init__(self) -> None:
        self.due_above: float = math.inf  # the count of young objects above which a collection is due
        self.memory_has_grown = False
        self._memory_limit = 0
        self._page_faults = 0
        self._threshold: int | None = None  # the program's first threshold, while we are in charge
        self._since_middle = 0  # young objects examined since the last collection of the middle generation
        self._since_full = 0
        self._survivors = 0  # of the collections since the last full one
        self._blocks_after_full = 0

    @property
    def is_in_charge(self) -> bool:
        return self._threshold is not None

    @property
    def threshold(self) -> float:
        return self._threshold or math.inf  # 0 turns collection off

    def take_over(self) -> None:
        self._memory_limit = 0
        self._blocks_after_full = sys.getallocatedblocks()
        self._adopt_threshold()
        vars(gc).update(get_threshold=_get_programs_threshold, set_threshold=_set_programs_threshold)

    def hand_back(self) -> None:
        threshold = self.programs_thresholds()[0]
        self._threshold = None
        self.due_above = math.inf
        self.memory_has_grown = False
        _set_threshold(threshold)
        vars(gc).update(get_threshold=_get_threshold, set_threshold=_set_threshold)

    def refresh(self) -> None:
        """Notice growth of memory, and a new threshold, even one set through a name imported before we took over."""
        if self._threshold is None:
            return
        self._adopt_threshold()
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        if faults == self._page_faults or not (self._threshold and gc.isenabled()):
            return
        self._page_faults = faults
        used = _private_bytes()
        if not self._memory_limit:
            self._memory_limit = _next_limit(used)
        elif used > self._memory_limit:
            self.memory_has_grown = True
            self.due_above = -1

    def set_thresholds(self, young: int, *older: int) -> None:
        if self._threshold is None:
            _set_threshold(young, *older)
            return
        young = operator.index(young)
        _set_threshold(_OUT_OF_REACH, *older)
        self._keep_threshold(young)

    def _adopt_threshold(self) -> None:
        threshold = _get_threshold()[0]
        if threshold != _OUT_OF_REACH:
            _set_threshold(_OUT_OF_REACH)
            self._keep_threshold(threshold)
        elif self._threshold is None:
            self._keep_threshold(threshold)

    def _keep_threshold(self, threshold: int) -> None:
        self._threshold = threshold
        self.due_above = self.threshold

    def programs_thresholds(self) -> tuple[int, int, int]:
        young, middle, old = _get_threshold()
        if young == _OUT_OF_REACH and self._threshold is not None:
            young = self._threshold
        return young, middle, old

    def is_due(self) -> bool:
        return gc.get_count()[0] > self.due_above and gc.isenabled()

    def collect(self) -> None:
        """Finalizers run, on this thread."""
        count = gc.get_count()[0]
        young, middle, old = self.programs_thresholds()
        self._since_middle += count
        self._since_full += count
        # As in CPython, a full collection waits until the heap has grown by some share. Otherwise the time to build a
        # large heap would grow with its square. About half of the allocated blocks are objects that gc tracks.
        if self.memory_has_grown:
            self._collect_for_memory()
        elif self._since_full > young * middle * old and self._survivors > self._blocks_after_full // 8:
            self._collect_fully()
        elif self._since_middle > young * middle:
            self._since_middle = 0
            self._survivors += max(0, count - gc.collect(1))
        else:
            self._survivors += max(0, count - gc.collect(0))
        # gc.collect does nothing while another collection is in a finalizer. We must not then try again at once.
        left = gc.get_count()[0]
        if self._threshold:
            self.due_above = self._threshold + (left if left >= count else 0)

    def _collect_fully(self) -> None:
        self._since_middle = self._since_full = self._survivors = 0
        gc.collect()
        self._blocks_after_full = sys.getallocatedblocks()

    def _collect_for_memory(self) -> None:
        """Only the young objects, if that is enough. Freed memory goes back to the kernel, so that it can be told."""
        gc.collect(1)
        libc.malloc_trim(0)
        if _private_bytes() > self._memory_limit - _MEMORY_STEP // 2:
            self._collect_fully()
            libc.malloc_trim(0)
            self._memory_limit = _next_limit(_private_bytes())
        self.memory_has_grown = False


def _next_limit(used: int) -> int:
    return used + max(_MEMORY_STEP, used // 4)


def _private_bytes() -> int:
    """Resident memory, without shared memory and files. 0 if no descriptor is left to ask with."""
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read().split()
        return (int(resident) - int(shared)) * resource.getpagesize()
    return 0


collector = Collector()


@functools.wraps(_get_threshold)
def _get_programs_threshold() -> tuple[int, int, int]:
    return collector.programs_thresholds()


@functools.wraps(_set_threshold)
def _set_programs_threshold(*thresholds: int) -> None:
    collector.set_thresholds(*thresholds)
