"""QoS settings and launch attributes. Both are checked and shown in traces; only a timeout has an effect."""

import dataclasses
import math
from collections.abc import Mapping
from enum import IntEnum
from numbers import Integral, Real

from emu.errors import EmuError

_QOS_ILLEGAL_PARA = 3
_U32 = 2**32 - 1
_QOS_MOST = {"mpam_id": 127, "qos": 7, "hardlimit": 1, "mode": 2}
# In the order of their ids, from 1.
ATTRIBUTES = {
    "schem_mode": 1, "local_memory_size": _U32, "engine_type": 1, "block_dim_offset": _U32, "block_task_prefetch": 1,
    "data_dump": 1, "timeout": 0xFFFF,
}  # fmt: skip


class QosStreamType(IntEnum):
    STREAM_FORWARD_COMPUTE = 0
    STREAM_BACKWARD_COMPUTE = 1
    STREAM_PARAMETER_UPDATE = 2
    STREAM_GRADUATION_AGGREGATION = 3
    STREAM_HCCL_MODEL_LAY_PARALLEL_FEATURE_MAP = 4
    STREAM_HCCL_MODEL_PIPELINE_PARALLEL_FEATURE_MAP = 5
    STREAM_HCCL_PARAMETER_PREFETCH = 6
    STREAM_HCCL_FEATURE_MAP_PREFETCH = 7
    STREAM_HCCL_FEATURE_MAP_SHARE = 8
    STREAM_HCCL_EMBEDDING_READ_WRITE = 9
    STREAM_DVPP_COMPUTE = 10
    STREAM_L2CACHE_PREFETCH = 11
    STREAM_L2CACHE_INV_WRB_FLUSH = 12
    STREAM_AIV_H2D_COPY = 13
    STREAM_OTHERS = 14


class QosEngineType(IntEnum):
    AI = 0
    HCCL = 1
    AICPU = 2
    MEMCPYS = 3
    CMO = 4


@dataclasses.dataclass(frozen=True)
class QosConfig:
    """It shapes no bandwidth."""

    mpam_id: int = 0
    bw_high: int = 0
    bw_low: int = 0
    qos: int = 0
    hardlimit: int = 0
    pmg: int = 0
    ns: int = 0
    mode: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            most = _QOS_MOST.get(name, _U32)
            if not (isinstance(value, Integral) and 0 <= int(value) <= most):
                raise EmuError(f"{name} must be a whole number from 0 to {most}, not {value!r:.60}", _QOS_ILLEGAL_PARA)


def describe_qos(config: QosConfig, stream_type: int, engine_type: int) -> dict[str, object]:
    try:
        types = {"stream_type": QosStreamType(stream_type).name, "engine_type": QosEngineType(engine_type).name}
    except ValueError as error:
        raise EmuError(str(error), _QOS_ILLEGAL_PARA) from None
    if not isinstance(config, QosConfig):
        raise EmuError(f"expected a QosConfig, not {type(config).__name__}", _QOS_ILLEGAL_PARA)
    return {**types, **{name: int(value) for name, value in vars(config).items()}}


def checked_attributes(attributes: Mapping[str, float] | None) -> dict[str, float]:
    if not isinstance(attributes, Mapping | None):
        raise EmuError(f"attributes= takes a dict, not {type(attributes).__name__}")
    for name, value in (attributes or {}).items():
        if name not in ATTRIBUTES:
            raise EmuError(f"the launch attributes are {', '.join(ATTRIBUTES)}, not {name!r:.60}")
        if not (isinstance(value, Real if name == "timeout" else Integral) and 0 <= float(value) <= ATTRIBUTES[name]):
            raise EmuError(f"the attribute {name} must be a number from 0 to {ATTRIBUTES[name]}, not {value!r:.60}")
    return {name: float(value) if name == "timeout" else int(value) for name, value in (attributes or {}).items()}


def timeout_of(attributes: Mapping[str, float], default: float = math.inf) -> float:
    """0 leaves the default."""
    return attributes.get("timeout") or default
