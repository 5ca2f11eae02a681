"""Token counts in one vocabulary for every provider, and what they cost."""

from bisect import bisect_left
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated

import msgspec

# Prompt lengths above which providers charge other rates.
_SIZE_CLASSES = (0, 32_000, 128_000, 200_000, 256_000, 272_000, 512_000)

_Rate = Annotated[float, msgspec.Meta(ge=0)]


class Usage(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The counts do not overlap: `input` is only what was charged at the full rate."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0  # written to the provider's cache with its longer lifetime

    @property
    def total(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write + self.cache_write_long


class Price(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Prices are per million tokens. A missing cache rate falls back to the closest given rate."""

    input: _Rate  # prompt tokens
    output: _Rate = 0.0  # generated tokens
    cache_read: _Rate | None = None  # prompt cache reads (`input`)
    cache_write: _Rate | None = None  # prompt cache writes (`input`)
    cache_write_long: _Rate | None = None  # one-hour writes (`cache_write`)

    def of(self, usage: Usage) -> float:
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        write_long = write if self.cache_write_long is None else self.cache_write_long
        return (
            usage.input * self.input
            + usage.output * self.output
            + usage.cache_read * read
            + usage.cache_write * write
            + usage.cache_write_long * write_long
        ) / 1e6


def size_class_of(usage: Usage) -> int:
    """Calls of one size class are charged at the same rates, so their tokens can be added up."""
    return _SIZE_CLASSES[max(bisect_left(_SIZE_CLASSES, usage.total - usage.output) - 1, 0)]


def find_price(prices: Mapping[str, Price], model: str) -> Price | None:
    """The price under the model's name, else under the longest pattern (`gpt-5*`) that fits it."""
    if model in prices:
        return prices[model]
    patterns = [pattern for pattern in prices if fnmatchcase(model, pattern)]
    return prices[max(patterns, key=len)] if patterns else None
