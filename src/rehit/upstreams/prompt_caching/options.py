"""The `[prompt_cache]` table of rehit.toml: the providers' prices and limits, which vary by model."""

from fnmatch import fnmatchcase
from typing import Annotated

import msgspec

_Factor = Annotated[float, msgspec.Meta(ge=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]

_MIN_TOKENS = {
    "*": 1024,
    "*opus-4-5*": 4096,
    "*opus-4-6*": 4096,
    "*haiku-4-5*": 4096,
    "*opus-4-7*": 2048,
    "*3-5-haiku*": 2048,
    **dict.fromkeys(("*opus-5*", "*sonnet-5-5*", "*haiku-5-5*", "*fable-5*", "*mythos-5*"), 512),
}


class PromptCacheOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Prices are multiples of the input price, and `--prompt-caching` plans with them."""

    read_price: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.1  # a read
    write_price: _Factor = 1.25  # a write
    long_write_price: _Factor = 2.0  # a one-hour write
    min_tokens: dict[str, _Count] = {}  # the shortest cached prefix, by model pattern (built in)
    openai_models: tuple[str, ...] = ("gpt-5.[6-9]*", "gpt-[6-9]*")  # models with explicit breakpoints

    def min_tokens_of(self, model: str) -> int:
        """The shortest prefix that the provider caches. The longest pattern that fits wins."""
        table = self.min_tokens if any(fnmatchcase(model, p) for p in self.min_tokens) else _MIN_TOKENS
        return table[max((pattern for pattern in table if fnmatchcase(model, pattern)), key=len)]
