"""HybridServe (arXiv 2501.01792): offloads some pages as each layer's inputs, and rebuilds them on loading.

Inputs are smaller than keys and values only where the hidden size is below twice the KV heads' width.
Rebuilding costs two projections a layer, and runs while the next pages are fetched. So the best mix is the
one at which fetching and rebuilding take equally long. A short profile at start-up finds that mix.
"""

import logging
import secrets
import timeit
from functools import partial
from typing import Any

import numpy as np

from rehit.core.entry import INTERNAL_TAG, Entry, Layer
from rehit.core.errors import StoreError
from rehit.engine.backends.base import Backend
from rehit.engine.models.config import ModelConfig
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import PAGE_TOKENS
from rehit.engine.pages.offload import Rebuilder
from rehit.stores.tiered.store import TieredStore

_PROBES = 3

_log = logging.getLogger("rehit")


def make_rebuilder(
    backend: Backend, config: ModelConfig, options: EngineOptions, store: TieredStore | None
) -> Rebuilder | None:
    """The rebuilder for stored layer inputs, if the back end has one. Only hybrid offload writes them."""
    rebuild = getattr(backend, "rebuild", None)
    rebuilder = rebuild and Rebuilder((config.num_layers, PAGE_TOKENS, config.hidden_size), rebuild)
    if options.offload == "hybrid":
        layout = backend.memory.layout
        page_bytes = layout.exact_bytes if layout.bits == 16 else layout.packed_bytes
        input_bytes = 2 * config.num_layers * PAGE_TOKENS * config.hidden_size
        reason = ""
        if input_bytes >= page_bytes:
            reason = f"this model's layer inputs take {input_bytes / page_bytes:.2g} times their bytes"
        elif layout.bits < 16:
            reason = "they are quantised"
        elif rebuilder is None:
            reason = "only the torch back end, in one process, can rebuild them"
        elif store is None:
            reason = "there is no store to offload to"
        elif (fetch_seconds := _time_fetch(store, page_bytes)) is None:
            reason = "the store does not keep a page at present, so it cannot be profiled"
        else:
            rebuild_one = partial(rebuilder.rebuild, np.ones(rebuilder.shape, np.float16), 0)
            rebuild_seconds = min(timeit.repeat(rebuild_one, repeat=_PROBES, number=1))
            rebuilder.share = balanced_share(fetch_seconds, rebuild_seconds, input_bytes / page_bytes)
            _log.info("Hybrid offload keeps %.0f%% of pages as layer inputs", 100 * rebuilder.share)
        if reason:
            _log.warning("Hybrid offload keeps keys and values: %s", reason)
    return rebuilder


def balanced_share(fetch_seconds: float, rebuild_seconds: float, size_ratio: float) -> float:
    """The share f of pages to keep as inputs, where fetch × (1 − f + f × size_ratio) = rebuild × f."""
    return min(fetch_seconds / (rebuild_seconds + fetch_seconds * (1 - size_ratio)), 1.0)


def _time_fetch(store: TieredStore, num_bytes: int) -> float | None:
    now, value = store.clock(), secrets.token_bytes(num_bytes)
    keys = [secrets.token_hex(20) for _ in range(_PROBES)]
    times: dict[str, Any] = {"created_at": now, "fresh_until": now + 600, "keep_until": now + 600}
    store.put_many(
        [Entry(key=key, layer=Layer.KV, value=value, tenant=f"{INTERNAL_TAG}probe", **times) for key in keys]
    )
    store.flush()
    found: list[Entry | None] = []
    seconds = min(timeit.repeat(lambda: found.append(store.get(keys[len(found)])), repeat=_PROBES, number=1))
    try:
        store.delete(keys)
    except StoreError:
        return None
    return seconds if all(found) else None
