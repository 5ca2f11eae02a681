"""Durations and sizes as people write them."""

import math
import re

from rehit.core.entry import FOREVER
from rehit.core.errors import ConfigError

_QUANTITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", re.ASCII)
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _BYTES |= {_prefix: 1000**_power, f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_duration(value: str | float, name: str = "duration") -> float:
    """Seconds in `90s`, `12h`, `7d` or a bare number. `name` is what an error calls the value."""
    return _parse(value, _SECONDS, f"{name} must be a duration such as 90s, 12h or 7d")


def parse_ttl(value: str | float, name: str = "ttl") -> float:
    """A duration, or `never`, which is FOREVER."""
    if isinstance(value, str) and value.strip().lower() == "never":
        return FOREVER
    return min(
        _parse(value, _SECONDS, f"{name} must be a duration such as 90s, 12h or 7d, or never"), FOREVER
    )


def parse_size(value: str | float, name: str = "size") -> int:
    """Bytes in `500MB`, `1GiB` or a bare number. `name` is what an error calls the value."""
    return int(_parse(value, _BYTES, f"{name} must be a size such as 500MB or 1GB"))


def format_size(num_bytes: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if num_bytes < 999.5:
            return f"{num_bytes:.3g} {unit}"
        num_bytes /= 1000
    return f"{num_bytes:,.1f} TB"


def _parse(value: str | float, units: dict[str, float] | dict[str, int], complaint: str) -> float:
    amount = math.nan
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(value.lower())
        if match and match[2] in units:
            amount = float(match[1]) * units[match[2]]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    if not 0 <= amount < 1e18:
        raise ConfigError(f"{complaint}, not {value!r}")
    return float(amount)
