"""The program's last finalizers.

The interpreter stops our threads before it finalizes the objects that are still alive at exit. A ``__del__`` that then
enqueued a task would wait for ever. So those finalizers are run a moment earlier, while the rank is still in its job.
As after a collection, each runs only once, and finds every other object intact.
"""

import contextlib
import ctypes
import gc
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, GeneratorType, ModuleType

from emu.hang.stacks import current_frames
from emu.stream.worker import EmulatorThread

_SHARED_BY_ALL = (type, ModuleType, FunctionType, FrameType)  # through these, everything refers to everything


def run_remaining_finalizers() -> None:
    if not _objects_with_finalizers():
        return
    gc.collect()  # as the interpreter does first
    _finalize(reversed(_objects_with_finalizers()))  # so that the oldest goes first


def close_remaining_files() -> None:
    """For a process that will end without the interpreter's teardown: run the libraries' finalizers too."""
    gc.disable()  # a collection could close a file before its buffer
    objects = gc.get_objects()
    kinds = set(filter(_has_librarys_finalizer, set(map(type, objects))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        _finalize(each for each in objects if type(each) in kinds)
    if sqlite := sys.modules.get("_sqlite3"):  # before Python 3.12, a connection has no finalizer
        for connection in (each for each in objects if issubclass(type(each), sqlite.Connection)):
            with contextlib.suppress(sqlite.Error):  # another thread made it
                sqlite.Connection.close(connection)


def _finalize(objects: Iterable[object]) -> None:
    """An object goes before those that it refers to, as it would by reference counts; otherwise the last goes first."""
    candidates = list(objects)
    visited: set[int] = set()
    # These are still needed, and are left to the interpreter.
    in_use = _referents_first([sys.stdin, sys.stdout, sys.stderr, *_variables_of_other_threads()], visited)
    wanted = set(map(id, candidates))
    ordered = [each for each in _referents_first(candidates, visited) if id(each) in wanted]
    del in_use
    for each in reversed(ordered):
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(each))


def _objects_with_finalizers() -> list[object]:
    objects = gc.get_objects()
    kinds = set(filter(_has_programs_finalizer, set(map(type, objects))))
    return [
        each
        for each in objects
        if (type(each) in kinds or (type(each) is GeneratorType and _is_programs_generator(each)))
        and not gc.is_finalized(each)
    ]


def _finalizer_of(kind: type) -> object:
    return next((vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base)), None)


def _has_librarys_finalizer(kind: type) -> bool:
    return kind is not GeneratorType and _finalizer_of(kind) is not None


def _has_programs_finalizer(kind: type) -> bool:
    method = _finalizer_of(kind)
    return isinstance(method, FunctionType) and _is_programs_module(method.__module__)


def _is_programs_generator(generator: "GeneratorType[object, object, object]") -> bool:
    """Finalizing one that is suspended runs its ``finally`` blocks."""
    frame = generator.gi_frame
    return bool(frame and not generator.gi_running and _is_programs_module(frame.f_globals.get("__name__")))


def _is_programs_module(name: object) -> bool:
    """The standard library's finalizers do not call the emulator, and ours is the one that is running."""
    package = str(name).partition(".")[0]
    return package != "emu" and package not in sys.stdlib_module_names


def _variables_of_other_threads() -> list[object]:
    ours = {thread.ident for thread in threading.enumerate() if isinstance(thread, EmulatorThread)}
    variables: list[object] = []
    for ident, innermost in current_frames().items():
        frame: FrameType | None = None if ident in ours or ident == threading.get_ident() else innermost
        while frame:
            variables += [*frame.f_locals.values(), frame.f_globals, *_named_in_modules(frame)]
            frame = frame.f_back
    return variables


def _named_in_modules(frame: FrameType) -> list[object]:
    """What the frame's code may reach as ``module.name``."""
    names = frame.f_code.co_names
    modules = [each for each in map(frame.f_globals.get, names) if type(each) is ModuleType]
    return [vars(module).get(name) for module in modules for name in names]


def _referents(each: object) -> list[object]:
    referents = gc.get_referents(each)
    if type(each) is GeneratorType and each.gi_frame:  # before Python 3.11, only its frame refers to its variables
        referents += each.gi_frame.f_locals.values()
    return referents


def _referents_first(roots: Iterable[object], visited: set[int]) -> list[object]:
    """What the roots reach that is not yet ``visited``, each object after all that it refers to, cycles apart."""
    ordered = []
    path: list[tuple[object, Iterator[object]]] = [(None, iter(roots))]
    while path:
        for each in path[-1][1]:
            if id(each) not in visited and gc.is_tracked(each) and not issubclass(type(each), _SHARED_BY_ALL):
                visited.add(id(each))
                path.append((each, iter(_referents(each))))
                break
        else:
            ordered.append(path.pop()[0])
    return ordered
