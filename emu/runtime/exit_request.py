"""Learning that the program is ending by ``sys.exit`` or ``raise SystemExit``, for which Python has no hook."""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
from typing import NoReturn

from emu.errors import exit_status

_CODE = vars(SystemExit)["code"]
_requests: list[SystemExit] = []  # copies: a traceback would keep the program's variables alive
_PYTHONS_EXIT = sys.exit


def watch() -> None:
    """The interpreter reads the exception's ``code`` once no frame is left, which no Python code can do."""

    def read_code(request: SystemExit) -> object:
        code = _CODE.__get__(request)
        if sys._getframe().f_back is None:
            _requests.append(SystemExit(code))
        return code

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read_code, _CODE.__set__, _CODE.__delete__, _CODE.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    # Before Python 3.12, sys.exit makes no exception object unless something catches it.
    if sys.version_info < (3, 12) and sys.exit is _PYTHONS_EXIT:
        sys.exit = _exit


@functools.wraps(sys.exit)
def _exit(status: object = None, /) -> NoReturn:
    arguments = status if isinstance(status, tuple) else () if status is None else (status,)
    raise SystemExit(*arguments)


def failure() -> SystemExit | None:
    """The request that is ending the program, unless it asks for status 0."""
    return next((request for request in _requests if exit_status(request)), None)
