"""How many pages and threads a back end gets."""

from rehit.core.machine import usable_cores
from rehit.core.units import parse_size
from rehit.engine.models.config import ModelConfig
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import BITS, PageLayout
from rehit.engine.pages.pool import count_slots

_MAX_THREADS = 16  # by default; more would only contend for memory


def page_plan(config: ModelConfig, options: EngineOptions) -> tuple[PageLayout, tuple[int, int]]:
    """The page layout, and the numbers of exact and packed pages in the pool."""
    layout = PageLayout(config.num_layers, config.num_kv_heads, config.head_size, BITS[options.kv])
    return layout, count_slots(layout, parse_size(options.pool_size, "pool_size"))


def count_threads(options: EngineOptions) -> int:
    return options.threads or min(usable_cores(), _MAX_THREADS)
