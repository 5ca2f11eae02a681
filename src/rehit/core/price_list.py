"""Prices that nobody has to type: the list that genai-prices bundles, under the user's own `[prices]`."""

import re
from collections.abc import Mapping
from functools import lru_cache

from rehit.core.prices import Price, Usage, find_price, size_class_of

_PROBE_TOKENS = 1000
# The list has these models, but cannot tell from their names whose they are.
_PROVIDERS = {
    "openai": re.compile(r"text-embedding-(3|ada)"),
    "aws": re.compile(r"([a-z-]+\.)?(amazon|anthropic|cohere|deepseek|meta|mistral|openai|qwen)\."),
}


class PriceList:
    """Finds a model's price. The first look at the list takes a moment, so keep it off a request's path."""

    def __init__(self, overrides: Mapping[str, Price]) -> None:
        self._overrides = overrides

    def price(self, model: str, version: str = "", size_class: int = 0) -> Price | None:
        """By the model that was asked for, else by the one that answered. None if neither is known."""
        names = [name for name in (model, version) if name]
        own = (find_price(self._overrides, name) for name in names)
        listed = (_listed(name, size_class) for name in names)
        return next(filter(None, own), None) or next(filter(None, listed), None)

    def cost(self, model: str, version: str, usage: Usage | None) -> float | None:
        price = usage and self.price(model, version, size_class_of(usage))
        return price.of(usage) if price and usage else None


@lru_cache(maxsize=4096)
def _listed(model: str, size_class: int) -> Price | None:
    """US dollars at today's standard rates, found by pricing a prompt of that size with a few more tokens."""
    import genai_prices

    model = next((f"{name}/{model}" for name, names in _PROVIDERS.items() if names.match(model)), model)

    def cost(**tokens: int) -> float:
        tokens["input_tokens"] = size_class + _PROBE_TOKENS + tokens.get("input_tokens", 0)
        # This provider id lets a name start with its provider's, as in `openai/gpt-5`.
        priced = genai_prices.calc_price(genai_prices.Usage(**tokens), model, provider_id="litellm")
        return float(priced.total_price)

    def rate(*units: str) -> float:
        added = cost(**dict.fromkeys(units, _PROBE_TOKENS)) - cost()
        return round(max(added, 0) * 1e6 / _PROBE_TOKENS, 9)

    try:
        price = Price(
            input=rate("input_tokens"),
            output=rate("output_tokens"),
            cache_read=rate("input_tokens", "cache_read_tokens"),
            cache_write=rate("input_tokens", "cache_write_tokens"),
            cache_write_long=rate("input_tokens", "cache_write_tokens", "cache_write_1h_tokens"),
        )
    except (LookupError, ValueError):
        return None
    return price if price.input or price.output else None  # it is priced by something other than tokens
