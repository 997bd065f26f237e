"""The emulator's one exception, and the vendor's codes that it carries."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple


class AclCode(IntEnum):
    """The ``ACL_ERROR_*`` values in use. All but the first four are ``ACL_ERROR_RT_*``."""

    INVALID_PARAM = 100000
    REPEAT_INITIALIZE = 100002
    REPEAT_FINALIZE = 100037
    FEATURE_UNSUPPORTED = 200006

    PARAM_INVALID = 107000
    INVALID_DEVICEID = 107001
    CONTEXT_NULL = 107002
    STREAM_CONTEXT = 107003
    EVENT_TIMESTAMP_INVALID = 107006
    ADDR_UNALIGNED = 107008
    STREAM_SUBSCRIBE = 107011
    THREAD_SUBSCRIBE = 107012
    STREAM_NO_CB_REG = 107015
    INVALID_HANDLE = 107017
    WAIT_TIMEOUT = 107019
    TASK_TIMEOUT = 107020
    STREAM_ABORT = 107023
    FEATURE_NOT_SUPPORT = 207000
    MEMORY_ALLOCATION = 207001
    NO_DEVICE = 207004
    NO_EVENT_RESOURCE = 207007
    NO_STREAM_RESOURCE = 207008
    NO_NOTIFY_RESOURCE = 207009
    INTERNAL_ERROR = 507000
    TS_ERROR = 507001
    REPORT_TIMEOUT = 507012
    AICORE_TIMEOUT = 507014
    AICORE_EXCEPTION = 507015
    VECTOR_CORE_TIMEOUT = 507034
    VECTOR_CORE_EXCEPTION = 507035
    STREAM_SYNC_TIMEOUT = 507046
    EVENT_SYNC_TIMEOUT = 507047


class HcclCode(IntEnum):
    """The ``HCCL_E_*`` values in use."""

    PARA = 1
    PTR = 2
    MEMORY = 3
    INTERNAL = 4
    NOT_SUPPORT = 5
    NOT_FOUND = 6
    UNAVAIL = 7
    TIMEOUT = 9
    RUNTIME = 15
    AGAIN = 20
    REMOTE = 21


class FailedAt(NamedTuple):
    """Where a task failed."""

    device: int
    stream: int
    line: tuple[str, int] | None  # the file and line that enqueued it


class EmuError(Exception):
    """A call or a stream task failed. ``code`` is the number that the vendor's runtime would return.

    If a wait was diagnosed, ``findings`` has the diagnosis as a JSON report gives it.
    """

    __module__ = "emu"
    failed_task: FailedAt | None = None
    verdict = ""  # names the diagnosis that this error carries
    follows_rank: int | None = None  # the rank whose end caused this error

    def __init__(self, message: str, code: int = AclCode.PARAM_INVALID) -> None:
        super().__init__(message)
        self.code = int(code)
        self.findings: list[dict[str, Any]] = []

    def with_message(self, message: str) -> EmuError:
        """A new error with the same code, findings and cause."""
        error = EmuError(message)
        vars(error).update(vars(self))
        error.__cause__ = self.__cause__
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, self.__dict__
