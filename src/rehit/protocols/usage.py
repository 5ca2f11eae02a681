"""Helpers for reading and writing a provider's token counts."""

from typing import Any

from rehit.core.prices import Usage
from rehit.protocols.base import field_at


def input_tokens(usage: Usage) -> int:
    return usage.total - usage.output


def token_count(counts: Any, name: str) -> int:
    """0 where the count is missing, or is not a plausible number. Dots lead into objects."""
    value = field_at(counts, name)
    return int(value) if type(value) in (int, float) and 0 < value < 1e15 else 0
