"""The settings that all ranks of a job share."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from emu.errors import EmuError

MAX_RANKS = 1024
DEVICES_PER_SERVER = 64
NOTIFY_MODES = ("stub", "hardware")


def parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"expected seconds above 0, or 'inf' for never, not {text!r}")
    return seconds


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.strip().upper())
    size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if size < 1:
        raise ValueError(f"expected a size such as 65536, 512M or 32G, not {text!r}")
    return size


def parse_notify_mode(text: str) -> str:
    if text.strip().lower() not in NOTIFY_MODES:
        raise ValueError(f"expected 'stub' or 'hardware', not {text!r}")
    return text.strip().lower()


def check_timeout(timeout: float | None, default: float) -> float:
    """The seconds that a call's ``timeout`` argument stands for."""
    if timeout is None:
        return default
    if not (isinstance(timeout, Real) and timeout >= 0):
        raise EmuError(f"a timeout is a number of seconds, math.inf for never or None for the default, not {timeout!r}")
    return float(timeout)


_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "notify_timeout": ("EMU_NOTIFY_TIMEOUT", parse_seconds),
    "notify_mode": ("EMU_NOTIFY_MODE", parse_notify_mode),
    "device_memory": ("EMU_DEVICE_MEMORY", parse_bytes),
}


@dataclass(frozen=True)
class Settings:
    notify_timeout: float = 20.0
    notify_mode: str = "stub"
    device_memory: int = 64 << 30
    timeouts_suspended: bool = False  # those of streams, while somebody debugs a rank
    spill: str = ""  # the file that keeps what the task logs overwrite

    @classmethod
    def from_environment(cls, environ: Mapping[str, str], **given: Any) -> Settings:
        """Values in ``given`` that are not None beat the environment."""
        values = {field: value for field, value in given.items() if value is not None}
        for field, (variable, parse) in _VARIABLES.items():
            if field not in values and environ.get(variable):
                try:
                    values[field] = parse(environ[variable])
                except ValueError as error:
                    raise EmuError(f"{variable}: {error}") from None
        return cls(**values)
