"""Taking over Python's automatic garbage collection, so that it can be done at safe points.

The interpreter's first threshold is moved out of reach. ``gc.get_threshold`` and ``gc.set_threshold`` go on showing
and taking the program's own, and ``gc.disable`` is obeyed.
"""

import functools
import gc
import math
import operator
import sys

_OUT_OF_REACH = 2**31 - 1
_get_threshold = gc.get_threshold
_set_threshold = gc.set_threshold


class Collector:
    """Decides when to collect, and which generation, as the interpreter would. The process has one.

    Any thread may use it. A race between two can only move a collection by a little.
    """

    def __init__(self) -> None:
        self.due_above: float = math.inf  # the count of young objects above which a collection is due
        self._threshold: int | None = None  # the program's first threshold, while we are in charge
        self._since_middle = 0  # young objects examined since the last collection of the middle generation
        self._since_full = 0
        self._survivors = 0  # of the collections since the last full one
        self._blocks_after_full = 0

    @property
    def is_in_charge(self) -> bool:
        return self._threshold is not None

    def take_over(self) -> None:
        self._blocks_after_full = sys.getallocatedblocks()
        self._adopt_threshold()
        vars(gc).update(get_threshold=_get_programs_threshold, set_threshold=_set_programs_threshold)

    def hand_back(self) -> None:
        threshold = self.programs_thresholds()[0]
        self._threshold = None
        self.due_above = math.inf
        _set_threshold(threshold)
        vars(gc).update(get_threshold=_get_threshold, set_threshold=_set_threshold)

    def refresh(self) -> None:
        """Notice a new threshold, even one that was set through a name imported before we took over."""
        if self._threshold is not None:
            self._adopt_threshold()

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
        self.due_above = threshold or math.inf  # 0 turns collection off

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
        if self._since_full > young * middle * old and self._survivors > self._blocks_after_full // 8:
            self._since_middle = self._since_full = self._survivors = 0
            gc.collect()
            self._blocks_after_full = sys.getallocatedblocks()
        elif self._since_middle > young * middle:
            self._since_middle = 0
            self._survivors += max(0, count - gc.collect(1))
        else:
            self._survivors += max(0, count - gc.collect(0))
        # gc.collect does nothing while another collection is in a finalizer. We must not then try again at once.
        left = gc.get_count()[0]
        if self._threshold:
            self.due_above = self._threshold + (left if left >= count else 0)


collector = Collector()


@functools.wraps(_get_threshold)
def _get_programs_threshold() -> tuple[int, int, int]:
    return collector.programs_thresholds()


@functools.wraps(_set_threshold)
def _set_programs_threshold(*thresholds: int) -> None:
    collector.set_thresholds(*thresholds)
