"""Helpers for reading and writing a provider's token counts."""

from typing import Any

from rehit.core.prices import Usage


def input_tokens(usage: Usage) -> int:
    return usage.total - usage.output


def token_count(counts: Any, name: str) -> int:
    """0 where the count is missing, or is not a plausible number."""
    value = counts.get(name) if type(counts) is dict else None
    return int(value) if type(value) in (int, float) and 0 < value < 1e15 else 0  # type: ignore[arg-type,operator]
