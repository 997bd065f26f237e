"""The clock that timeouts run on. It stands still while the process is stopped."""

import math
import threading
import time

_SLACK = 0.25  # seconds by which a tick may be late on a busy machine


class RunningClock:
    """Seconds for which this process has been able to run. Any thread may read it.

    Nothing tells a process of Ctrl-Z, SIGSTOP, a debugger or a paused container. So one thread of the process calls
    ``tick`` regularly. If the clock then goes unread for much longer than that thread promised, and the process did
    not use the time to compute, the process was stopped.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._period = math.inf
        self._read_at = time.monotonic()
        self._cpu_at_tick = 0.0
        self._stopped = 0.0

    def now(self) -> float:
        with self._lock:
            now = time.monotonic()
            gap = now - self._read_at
            if gap > self._period + _SLACK:
                self._stopped += max(0.0, gap - (time.process_time() - self._cpu_at_tick))
            self._read_at = now
            return now - self._stopped

    def tick(self, period: float) -> float:
        """Read the clock, and promise the next tick within ``period`` seconds. A shorter stop may go unnoticed."""
        now = self.now()
        self._cpu_at_tick = time.process_time()
        self._period = period
        return now
