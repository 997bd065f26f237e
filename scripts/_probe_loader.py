"""Has a Python load the package as ``scripts/test_coverage`` has compiled it. Each imports this as it starts."""

import marshal
import os
from importlib.machinery import SourceFileLoader

_FOLDER = os.environ["EMU_TEST_PROBES"]
_CodeType = type((lambda: None).__code__)
_get_plain_code = SourceFileLoader.get_code
_hits = None


def _map_hits():
    """A mapping that keeps no descriptor, since tests count those. It must never be freed, or it would close one."""
    import ctypes
    import mmap

    with open(f"{_FOLDER}/hits", "r+b") as file:
        os.close(next_descriptor := os.dup(file.fileno()))
        hits = mmap.mmap(file.fileno(), 0)
        os.close(next_descriptor)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(hits))
    return hits


def _bound(constant):
    if type(constant) is _CodeType:
        return constant.replace(co_consts=tuple(map(_bound, constant.co_consts)))
    return _hits if type(constant) is str and constant == "<the hits>" else constant


def _get_code(loader, name):
    global _hits
    if name.partition(".")[0] != "emu":
        return _get_plain_code(loader, name)
    if _hits is None:
        _hits = _map_hits()
    with open(f"{_FOLDER}/{name}", "rb") as file:
        return _bound(marshal.loads(file.read()))


SourceFileLoader.get_code = _get_code
