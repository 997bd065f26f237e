"""The vendor's enums, and the checks of what goes with them."""

import operator
from enum import IntEnum
from typing import TypeVar

from emu.errors import EmuError, HcclCode

E = TypeVar("E", bound=IntEnum)
MAX_NOTIFIES = 64


class CommEngine(IntEnum):
    COMM_ENGINE_CPU = 0
    COMM_ENGINE_CPU_TS = 1
    COMM_ENGINE_AICPU = 2
    COMM_ENGINE_AICPU_TS = 3
    COMM_ENGINE_AIV = 4
    COMM_ENGINE_CCU = 5


class CommProtocol(IntEnum):
    COMM_PROTOCOL_HCCS = 0
    COMM_PROTOCOL_ROCE = 1
    COMM_PROTOCOL_PCIE = 2
    COMM_PROTOCOL_SIO = 3
    COMM_PROTOCOL_UB_CTP = 4
    COMM_PROTOCOL_UBC_TP = 5
    COMM_PROTOCOL_UB_MEM = 6
    COMM_PROTOCOL_UBOE = 7
    COMM_PROTOCOL_HCCS_ONLY = 8
    COMM_PROTOCOL_UB_RTP = 9


class HcommTransferType(IntEnum):
    HCOMM_TRANSFER_TYPE_WRITE = 0
    HCOMM_TRANSFER_TYPE_WRITE_REDUCE = 1
    HCOMM_TRANSFER_TYPE_WRITE_WITH_NOTIFY = 2
    HCOMM_TRANSFER_TYPE_WRITE_REDUCE_WITH_NOTIFY = 3
    HCOMM_TRANSFER_TYPE_READ = 4
    HCOMM_TRANSFER_TYPE_READ_REDUCE = 5
    HCOMM_TRANSFER_TYPE_NOTIFY_RECORD = 6
    HCOMM_TRANSFER_TYPE_NOTIFY_WAIT = 7
    HCOMM_TRANSFER_TYPE_NOTIFY_WAIT_WITH_DEFAULT_TIMEOUT = 8


def member_of(kind: type[E], value: int) -> E:
    try:
        return kind(value)
    except ValueError as error:
        raise EmuError(str(error), HcclCode.PARA) from None


def below(limit: int, value: object, what: str) -> int:
    try:
        if 0 <= (number := operator.index(value)) < limit:  # type: ignore[arg-type]
            return number
    except TypeError:
        pass
    raise EmuError(f"{what} must be a whole number from 0 and below {limit}, not {value!r:.60}", HcclCode.PARA)
