"""Where a call from C arrives: who made it, and from which instruction."""

import ctypes
import functools
import os
import re
import sys
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, ClassVar

import _cffi_backend

from emu.acl.declarations import CALLS, VendorCall
from emu.core.safepoints import api_call
from emu.evidence import symbols
from emu.evidence.strings import origin
from emu.hang.native import Caller, NativeProgram
from emu.hang.stacks import open_dump
from emu.ipc import libc
from emu.runtime import api
from emu.sdk.marshalling import EntryPoint

_RTLD_DL_LINKMAP = 2
_FAILED = 2**64 - 1  # the library returns the call's code for an internal error
_FOREIGN_CALLERS = re.compile(r"/(libffi|_ctypes|_cffi_backend)[^/]*$")  # the site is then the Python line
# Unlike ctypes, cffi keeps a C thread's Python state from one call to the next, and with it the current context.
_ffi = _cffi_backend.FFI()


class _Shared(ctypes.Structure):
    _fields_: ClassVar = [("call", c_void_p), ("dump_fd", c_int)]


class _LinkMap(ctypes.Structure):
    _fields_: ClassVar = [("base", c_size_t), ("name", c_char_p)]


class _Bridge:
    instance: ClassVar["_Bridge"]

    def __init__(self, address: int) -> None:
        self._shared = _Shared.from_address(address)
        self._has_dump = not NativeProgram.embeds_python
        self._callback = _ffi.callback("uint64_t(uintptr_t, uintptr_t, uintptr_t)", self._call, error=_FAILED)
        self._shared.call = int(_ffi.cast("uintptr_t", self._callback))

    def _call(self, name: int, slots: int, caller: int) -> int:
        try:
            return self._dispatch(name, slots, caller)
        except KeyboardInterrupt:  # it cannot pass through C, so it is raised again afterwards
            ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyErr_SetInterrupt, None)
            return _FAILED

    @api_call
    def _dispatch(self, name: int, slots: int, caller: int) -> int:
        if not name:
            api.at_native_exit()
            return 0
        outer = origin.site
        try:
            address = _code_address(caller)
            origin.site = address and f"{address}:0"
            NativeProgram.callers[threading.get_ident()] = Caller(threading.get_native_id(), address)
            self._before()
            return _entry(name)(slots)
        finally:
            origin.site = outer

    def _before(self) -> None:
        if rank := api.joined():
            rank_context = rank.rank_context
            if rank_context.sync_trace and origin.site:
                rank_context.sync_trace.act_for_all_hosts()
            if not (self._has_dump or rank_context.refusal):
                self._has_dump, self._shared.dump_fd = True, open_dump(rank_context)


def connect(address: int, *, embeds_python: bool) -> None:
    NativeProgram.is_compiled, NativeProgram.embeds_python = True, embeds_python
    if embeds_python:
        with open("/proc/thread-self/cmdline", "rb") as file:
            sys.argv = [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
    _Bridge.instance = _Bridge(address)


@functools.cache
def _entry(name: int) -> EntryPoint:
    text = ctypes.string_at(name).decode()
    return EntryPoint(
        CALLS.get(text) or VendorCall("", "", "aclError", text, (), None, "this SDK is of another version")
    )


@functools.lru_cache(maxsize=1 << 16)
def _code_address(caller: int) -> str:
    """Of the call that returns to that address."""
    found: Any = POINTER(_LinkMap)()
    if not libc.blocking.dladdr1(c_void_p(caller), (c_void_p * 4)(), ctypes.byref(found), _RTLD_DL_LINKMAP):
        return ""
    binary = os.path.realpath(os.fsdecode(found.contents.name) or "/proc/thread-self/exe")
    return "" if _FOREIGN_CALLERS.search(binary) else symbols.code_address(binary, caller - found.contents.base - 1)
