"""When a synchronizing thread may run a collective itself, and the worker need not be woken for it."""

import _signal
import signal
from time import monotonic_ns

# A nap lasts for several calls, so that waking from it costs little beside them.
_SHORTEST_NAP, _LONGEST_NAP, _CALLS_PER_NAP, _NAPS_PER_DOZE = 0.01, 0.1, 20, 5
_ALERT_FOR = 30  # times as long as a task has just lain unnoticed
_HANDLED = [int(signal.Signals[f"SIG{name}"]) for name in ("ALRM", "CHLD", "HUP", "QUIT", "TERM", "USR1", "USR2")]
_SIGINT = int(signal.SIGINT)


def has_signal_handlers() -> bool:
    """One of the program's could synchronize, and would then wait for the very call that it has interrupted."""
    on_ctrl_c = _signal.getsignal(_SIGINT)
    if on_ctrl_c is not signal.default_int_handler and callable(on_ctrl_c):
        return True
    return any(map(callable, map(_signal.getsignal, _HANDLED)))


class Doze:
    """Waking the worker, and being woken by it, costs more than a small collective. So while a program synchronizes
    right after each, the worker is not woken for them. It takes naps, and after each picks up what nobody hurried.
    """

    def __init__(self) -> None:
        self.is_on = False
        self.nap = _SHORTEST_NAP
        self.hurried = 0  # synchronizes, since the worker last looked
        self.unnoticed_since = 0  # of a task for which it was not woken
        self._naps_left = self._alert_until = 0

    def take_over(self) -> None:
        """The worker has found tasks. What its naps cost a program that does not hurry them stays a small share."""
        if since := self.unnoticed_since:
            now, self.unnoticed_since = monotonic_ns(), 0
            self._alert_until = now + _ALERT_FOR * min(now - since, int(_LONGEST_NAP * 1e9))

    def plan(self) -> None:
        """Before the worker looks for tasks, and sleeps if there are none."""
        hurried, self.hurried = self.hurried, 0
        if not (hurried or self._naps_left) or monotonic_ns() < self._alert_until:
            self.nap, self._naps_left = _SHORTEST_NAP, 0
        else:
            self.nap = min(self.nap * 2, _LONGEST_NAP) if self.is_on and 0 < hurried < _CALLS_PER_NAP else self.nap
            self._naps_left = _NAPS_PER_DOZE if hurried else self._naps_left - 1
        self.is_on = bool(self._naps_left)
