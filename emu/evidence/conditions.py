"""What a wait can want of a flag."""

import operator
from collections.abc import Callable
from enum import IntEnum


class Until(IntEnum):
    EQUAL = 0
    AT_LEAST = 1
    ABOVE = 2
    BELOW = 3
    NOT_BEHIND = 4  # at least, for a 64-bit counter that may wrap
    ANY_BIT = 5
    ALL_BITS = 6
    A_CLEAR_BIT = 7  # some bit is clear in both


# How each is said, and how it is tested, given the flag's value and the wanted one.
TESTS: dict[int, tuple[str, Callable[[int, int], object]]] = {
    Until.EQUAL: ("equal {}", operator.eq),
    Until.AT_LEAST: ("be at least {}", operator.ge),
    Until.ABOVE: ("be above {}", operator.gt),
    Until.BELOW: ("be below {}", operator.lt),
    Until.NOT_BEHIND: ("be at least {}", lambda seen, wanted: (seen - wanted) % 2**64 < 2**63),
    Until.ANY_BIT: ("have a bit of {:#x}", operator.and_),
    Until.ALL_BITS: ("have all bits of {:#x}", lambda seen, wanted: seen & wanted == wanted),
    Until.A_CLEAR_BIT: ("have a clear bit outside {:#x}", lambda seen, wanted: seen | wanted != 2**64 - 1),
}
