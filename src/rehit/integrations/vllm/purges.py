"""Carries a purge of the store on to vLLM's own prefix cache."""

from collections import deque
from typing import Any

from rehit.core.entry import Entry, Layer, Selector
from rehit.stores.base import Change, Lost, Purged

_MAX_NAMES = 1_000_000


class PrefixCachePurger:
    """vLLM does not record whose a block is. So a purge that may match any block empties its prefix cache.

    Other tenants' pages then come back from the store. Only vLLM's scheduler thread may call `apply`.
    """

    def __init__(self, model: str) -> None:
        self.block_pool: Any = None
        self._model = model
        self._pending: deque[Selector] = deque()
        self._names: set[tuple[str, str]] = set()  # the tenants, namespaces and tags of all requests so far

    def on_change(self, change: Change) -> None:
        if isinstance(change, Purged | Lost):
            self._pending.append(change.selector if isinstance(change, Purged) else Selector())

    def note(self, label: Entry) -> None:
        if len(self._names) < _MAX_NAMES:
            self._names.update(_names_in(label))

    def apply(self) -> list[Selector]:
        """Returns the purges since the last call that may have matched."""
        purges = [self._pending.popleft() for _ in range(len(self._pending))]
        purges = list(filter(self._may_match, purges))
        if purges and self.block_pool is not None:
            self.evict(range(self.block_pool.num_gpu_blocks))
        return purges

    def evict(self, block_ids: Any) -> None:
        """Later requests cannot match these blocks. Running ones keep them."""
        if self.block_pool is not None:
            self.block_pool.evict_blocks(set(block_ids))

    def _may_match(self, purge: Selector) -> bool:
        is_for_pages = (
            purge.key is None and purge.layer in (None, Layer.KV) and purge.model in (None, self._model)
        )
        return is_for_pages and (len(self._names) >= _MAX_NAMES or _names_in(purge) <= self._names)


def _names_in(labels: Entry | Selector) -> set[tuple[str, str]]:
    names = [
        ("tenant", labels.tenant),
        ("namespace", labels.namespace),
        *(("tag", tag) for tag in labels.tags),
    ]
    return {(kind, name) for kind, name in names if name is not None}
