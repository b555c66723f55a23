"""Reads budgets as people write them: 2MB, 1.5ms, 10m."""

import math
import re
from collections.abc import Mapping

from edgekit.errors import InputError
from edgekit.options.shared import Quantity

_BYTES = {"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_MILLISECONDS = {"us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1, "s": 1e3}
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}


def size_bytes(value: Quantity | None) -> float | None:
    return _read(value, _BYTES, "--max-size", "2MB, 500kB or a number of bytes")


def ram_bytes(value: Quantity | None) -> int | None:
    found = _read(value, _BYTES, "--max-ram", "256kB, 256KiB or a number of bytes")
    return None if found is None else math.ceil(found)


def latency_ms(value: Quantity | None) -> float | None:
    return _read(value, _MILLISECONDS, "--max-latency", "1.5ms or 200us")


def seconds(value: Quantity | None) -> float:
    return _read(value, _SECONDS, "--time", "90s, 10m or 1h") or math.inf


def learning_seconds(value: Quantity | None) -> float | None:
    is_off = str(value).strip() in ("0", "0.0", *(f"0{unit}" for unit in _SECONDS))
    return 0 if is_off else _read(value, _SECONDS, "--learning-time", "90s, 10m, or 0 for none")


def _read(value: Quantity | None, units: Mapping[str, float], option: str, examples: str) -> float | None:
    """A number is in the unit that counts as 1. Text must name its unit, unless one of `units` has no name."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(\D*)", value.strip().lower())
        if not match or match[2] not in units:
            raise InputError(f"cannot read {option} {value!r}: write it like {examples}")
        value = round(float(match[1]) * units[match[2]], 9)
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{option} must be above 0, not {value:g}")
    return value
