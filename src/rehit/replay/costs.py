"""What a logged request cost, where the log does not say."""

import re
from collections.abc import Mapping
from functools import lru_cache

from blake3 import blake3

from rehit.core.price_list import PriceList
from rehit.core.prices import Price, Usage, size_class_of
from rehit.replay.formats import Logged
from rehit.replay.rows.bodies import UNNAMED_MODEL

CHARS_PER_TOKEN = 4

_BASE64 = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{1000,}")


class Prices:
    """Prices from `[prices]`, and then from the bundled list."""

    def __init__(self, overrides: Mapping[str, Price]) -> None:
        self._find = lru_cache(maxsize=1024)(PriceList(overrides).price)
        self._overrides = overrides

    def price(self, model: str, usage: Usage | None = None) -> Price | None:
        if model == UNNAMED_MODEL and not self._overrides:  # the list takes a moment to load
            return None
        return self._find(model, "", size_class_of(usage) if usage else 0)

    def money(self, logged: Logged, model: str, usage: Usage) -> float | None:
        return logged.cost or (price.of(usage) if (price := self.price(model, usage)) else None)


def shrink_media(text: str) -> str:
    """An image counts for a few hundred tokens, whatever the length of its base64."""
    if len(text) < 1000 or "data" not in text:
        return text
    return _BASE64.sub(lambda found: blake3(found[0].encode()).hexdigest(500), text)
