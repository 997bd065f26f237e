"""From an error to a return code, and what is kept or shown of it."""

import collections
import sys
import threading
import traceback

from emu.acl.declarations import VendorCall
from emu.errors import AclCode, EmuError, HcclCode
from emu.evidence.job_events import add_job_event
from emu.evidence.strings import parse_line
from emu.ipc.libc import getenv
from emu.report.text import plain
from emu.runtime import api

_TEXTS_KEPT, _NOTES_KEPT = 8, 1000
_ROUTINE = (AclCode.REPORT_TIMEOUT, AclCode.REPEAT_INITIALIZE)
_UNSUPPORTED = (AclCode.FEATURE_NOT_SUPPORT, AclCode.FEATURE_UNSUPPORTED)
_AS_HCCL: dict[int, int] = {
    AclCode.INVALID_PARAM: HcclCode.PTR,
    AclCode.STREAM_CONTEXT: HcclCode.PARA,
    AclCode.MEMORY_ALLOCATION: HcclCode.MEMORY,
    AclCode.NO_NOTIFY_RESOURCE: HcclCode.UNAVAIL,
    AclCode.NO_STREAM_RESOURCE: HcclCode.UNAVAIL,
    **dict.fromkeys(_UNSUPPORTED, HcclCode.NOT_SUPPORT),
    **dict.fromkeys((AclCode.TASK_TIMEOUT, AclCode.WAIT_TIMEOUT, AclCode.STREAM_SYNC_TIMEOUT), HcclCode.TIMEOUT),
    **dict.fromkeys(
        (AclCode.PARAM_INVALID, AclCode.INVALID_DEVICEID, AclCode.INVALID_HANDLE, AclCode.ADDR_UNALIGNED), HcclCode.PARA
    ),
}


class _Last(threading.local):
    code = 0

    def __init__(self) -> None:
        self.texts: collections.deque[str] = collections.deque(maxlen=_TEXTS_KEPT)  # newest first


last = _Last()


class _Told:
    """What a rank has already printed or noted."""

    def __init__(self) -> None:
        self.printed: set[str] = set()
        self.traced = 0
        self.noted: list[tuple[str, int]] = []


class NotEmulated(EmuError):
    """The hardware may well do it, so the user is told even if the program looks only at the code."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"it is not emulated: {reason}", AclCode.FEATURE_NOT_SUPPORT)


class Routine(EmuError):
    """Correct programs get it, so it is never shown as the cause of a failure."""


def null(argument: str) -> EmuError:
    return EmuError(f"{argument} is NULL", AclCode.INVALID_PARAM)


def returned(call: VendorCall, error: EmuError) -> int:
    """The code that ``call`` returns for ``error``."""
    code = error.code
    if call.is_hccl and code >= AclCode.INVALID_PARAM:
        code = int(_AS_HCCL.get(code, HcclCode.RUNTIME))
    elif not call.is_hccl and code < AclCode.INVALID_PARAM:  # a collective has failed on the stream
        code = int(AclCode.INTERNAL_ERROR)
    text = f"{call.name} returned {code}: {error}"
    last.texts.appendleft(text)
    if code >= AclCode.PARAM_INVALID and code != AclCode.FEATURE_UNSUPPORTED:
        last.code = code
    if not (code in _ROUTINE or isinstance(error, Routine)):
        _tell(text, code, error)
    return code


def _tell(text: str, code: int, error: EmuError) -> None:
    """Programs mostly print just the number. So a diagnosis, and what is not emulated, go to stderr too."""
    rank = api.joined()
    if rank is None:  # it could not join its job, or has not tried
        _print(f"emu: {text}")
        return
    rank_context, told = rank.rank_context, rank.rank_context.part(_Told)
    site = rank_context.strings.text(rank_context.strings.caller())
    once = text if isinstance(error, NotEmulated) else "" if rank_context.job.launcher_pid else error.verdict
    if (once and once not in told.printed) or getenv("ASCEND_SLOG_PRINT_TO_STDOUT") == "1":
        told.printed.add(once)
        _print(f"emu: rank {rank_context.rank}, {parse_line(site)}: {text}")
    if error.__cause__ and error.failed_task and not isinstance(error.__cause__, EmuError) and id(error) != told.traced:
        told.traced = id(error)  # a Python host function or kernel has raised
        _print(f"emu: {text}\n{''.join(traceback.format_exception(error.__cause__))}")
    if error.verdict or (told.noted[-1:] != [(site, code)] and len(told.noted) < _NOTES_KEPT):
        told.noted.append((site, code))
        what = text.partition("\n")[0][:400]
        add_job_event(rank_context.job, "returned", rank=rank_context.rank, site=site, what=what, verdict=error.verdict)


def _print(text: str) -> None:
    sys.stderr.write("".join(f"{plain(line)}\n" for line in text.splitlines()))
    sys.stderr.flush()
