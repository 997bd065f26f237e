"""The free ranges of an arena."""

import bisect


class Holes:
    """Best fit. Neighbouring holes are merged, and no step goes through all holes. The caller serializes access."""

    def __init__(self, start: int, end: int) -> None:
        self._whole = (start, end)
        self._end_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}
        self._starts_by_size: dict[int, dict[int, None]] = {}
        self._sizes: list[int] = []  # sorted, each once
        self._add(start, end)

    @property
    def is_all_free(self) -> bool:
        start, end = self._whole
        return self._end_by_start.get(start) == end

    def take(self, size: int) -> int | None:
        """The start of ``size`` bytes, or None if no hole is that large."""
        index = bisect.bisect_left(self._sizes, size)
        if index == len(self._sizes):
            return None
        start, _ = self._starts_by_size[self._sizes[index]].popitem()
        end = self._remove(start)
        if start + size < end:
            self._add(start + size, end)
        return start

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        if start in self._start_by_end:
            start = self._start_by_end[start]
            self._remove(start)
        if end in self._end_by_start:
            end = self._remove(end)
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        self._end_by_start[start] = end
        self._start_by_end[end] = start
        size = end - start
        if size not in self._starts_by_size:
            self._starts_by_size[size] = {}
            bisect.insort(self._sizes, size)
        self._starts_by_size[size][start] = None

    def _remove(self, start: int) -> int:
        """Returns the hole's end."""
        end = self._end_by_start.pop(start)
        del self._start_by_end[end]
        size = end - start
        starts = self._starts_by_size[size]
        starts.pop(start, None)
        if not starts:
            del self._starts_by_size[size]
            del self._sizes[bisect.bisect_left(self._sizes, size)]
        return end
