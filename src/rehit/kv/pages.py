"""Chains of KV pages in the store, for `rehit.kv.reuse` and the vLLM connector. Pages are opaque bytes."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_128

from rehit.core.entry import Entry, Layer, Scope
from rehit.core.errors import StoreError
from rehit.core.keys import derive_key
from rehit.stores.tiered.store import TieredStore

FORMAT_VERSION = 1  # part of every key, so that pages of another format are misses

_MAX_TAGS = 256  # a page with more is made again, since forgetting a tag would break purges
_FIRST_BATCH, _MAX_BATCH = 8, 1024
_BATCH_BYTES = 16_000_000

Page = tuple[bytes, dict[str, Any]]  # a value, and what is needed to read it


def chain_keys(
    scope: Scope, root: str, token_ids: Sequence[int], page_tokens: int, extras: Mapping[int, str] = {}
) -> list[str]:
    """A key for each whole page, which covers every earlier one. `extras` adds to a page by its index."""
    keys, previous = [], f"chain {FORMAT_VERSION} {root}"
    for index in range(len(token_ids) // page_tokens):
        tokens = array("q", token_ids[index * page_tokens : (index + 1) * page_tokens]).tobytes()
        previous = derive_key(
            Layer.KV, scope.tenant, scope.namespace, previous, tokens, extras.get(index, "")
        )
        keys.append(previous)
    return keys


def key_beside(key: str, purpose: str) -> str:
    """The key of something that belongs to a page, such as one rank's part of it."""
    return derive_key(Layer.KV, "", "", key, purpose)


def page_label(scope: Scope, model: str, began_at: float, ttl_seconds: float) -> Entry:
    """The owner and times of a request's pages. A purge after `began_at` keeps them out of the store."""
    until = began_at + (ttl_seconds if scope.ttl_seconds is None else min(scope.ttl_seconds, ttl_seconds))
    return Entry(
        key="",
        layer=Layer.KV,
        value=b"",
        created_at=began_at,
        fresh_until=until,
        keep_until=until,
        tenant=scope.tenant,
        namespace=scope.namespace,
        model=model,
        tags=scope.tags,
    )


@dataclass(frozen=True)
class PageStore:
    """Loads and saves chains of pages in batches. A damaged page or a failing store is a miss."""

    store: TieredStore

    def load(self, keys: Sequence[str]) -> Iterator[Entry]:
        """The pages, up to the first that cannot be used."""
        start, count = 0, _FIRST_BATCH
        while start < len(keys):
            for entry in self.store.get_many(keys[start : start + count]):
                if entry is None or not self.is_usable(entry):
                    return
                yield entry
            start += count
            count = min(_BATCH_BYTES // (entry.size if entry else 1) + 1, _MAX_BATCH)

    def is_usable(self, entry: Entry) -> bool:
        if entry.meta.get("checksum") != _checksum(entry.key, entry.value):
            self.store.counters.add("damaged_pages")
            return False
        if len(entry.tags) > _MAX_TAGS:
            with suppress(StoreError):
                self.store.delete([entry.key])
            return False
        return entry.is_fresh(self.store.clock())

    def save(self, label: Entry, keys: Sequence[str], num_stored: int, page: Callable[[int], Page]) -> None:
        """Stores a chain from `num_stored` on, and adds the label's tags to the pages before that.

        A page is no use without those before it. The last goes first, so that a full store evicts it first.
        """
        batch, size = [], 0
        for index in reversed(range(num_stored, len(keys))):
            value, meta = page(index)
            meta = {**meta, "checksum": _checksum(keys[index], value)}
            batch.append(replace(label, key=keys[index], value=value, meta=meta))
            size += len(value)
            if size >= _BATCH_BYTES or index == num_stored:
                self.store.put_many(batch)
                batch, size = [], 0
        self.store.add_tags(keys[:num_stored], label.tags, label.created_at)
        self.store.touch([replace(label, key=key) for key in reversed(keys[:num_stored])])


def _checksum(key: str, value: bytes) -> str:
    """It covers the key, so that a page under another's key counts as damaged."""
    digest = xxh3_128(key.encode())
    digest.update(value)
    return digest.hexdigest()
