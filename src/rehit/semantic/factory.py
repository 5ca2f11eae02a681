"""Makes the matcher that the options ask for. With the semantic cache off, nothing heavy is imported."""

from collections.abc import Mapping

from rehit.core.extras import needs_extra
from rehit.core.prices import Price
from rehit.pipeline.matcher import Matcher
from rehit.semantic.faq.pinned import PinnedMatcher
from rehit.semantic.options import SemanticOptions
from rehit.stores.tiered.store import TieredStore


def open_matcher(
    store: TieredStore,
    options: SemanticOptions,
    prices: Mapping[str, Price] | None = None,
    *,
    offline: bool = False,
) -> Matcher:
    """Opens the matcher. An `offline` one runs no background work and seeds its audits, so runs repeat."""
    if not options.enabled:
        return PinnedMatcher(store, options, prices or {})
    with needs_extra("semantic", "The semantic cache"):
        from rehit.semantic.matcher import SemanticMatcher
    return SemanticMatcher(store, options, prices or {}, offline)
