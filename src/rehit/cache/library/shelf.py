"""The part of a store that one memoised function, embedder or retriever uses."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from blake3 import blake3

from rehit.cache.controls import MAX_LABEL_CHARS, MAX_TAGS
from rehit.core.entry import ANONYMOUS, INTERNAL_TAG, Entry, Layer
from rehit.core.errors import ConfigError
from rehit.core.keys import KEY_BYTES, derive_key
from rehit.stores.tiered import TieredStore

# Set during a refresh or a retry: results and answers from before this time are not wanted.
refreshing_since: ContextVar[float] = ContextVar("refreshing_since", default=-1.0)

# Work that took longer is written through, so that even a killed process keeps it.
WORTH_A_WRITE_SECONDS = 0.002


def write_through(store: TieredStore) -> None:
    if store.is_shared and store.problem is None:
        store.flush()


def checked_namespace(namespace: str) -> str:
    if not isinstance(namespace, str) or len(namespace) > MAX_LABEL_CHARS or not namespace.isprintable():
        raise ConfigError(f"a namespace is a line of {MAX_LABEL_CHARS} characters at most, not {namespace!r}")
    return namespace.strip()


def checked_tags(tags: Iterable[str]) -> tuple[str, ...]:
    """Tags by the rules of the Rehit-Tags header, so that any layer's can be purged the same way."""
    listed = [tags] if isinstance(tags, str) or not isinstance(tags, Iterable) else list(tags)
    for tag in listed:
        if not isinstance(tag, str) or not 0 < len(tag.strip()) <= MAX_LABEL_CHARS or "," in tag:
            raise ConfigError(
                f"a tag is text of 1 to {MAX_LABEL_CHARS} characters with no comma, not {tag!r}"
            )
        if not tag.isprintable():
            raise ConfigError(f"a tag holds no line break or control character, unlike {tag!r}")
        if tag.strip().startswith(INTERNAL_TAG):
            raise ConfigError(f"tags that start with {INTERNAL_TAG!r} are reserved")
    if len(listed) > MAX_TAGS:
        raise ConfigError(f"an entry may have {MAX_TAGS} tags at most")
    return tuple(dict.fromkeys(tag.strip() for tag in listed))


class Shelf:
    def __init__(
        self, store: TieredStore, layer: str, *, namespace: str, model: str, ttl: float, tags: tuple[str, ...]
    ) -> None:
        self.store = store
        self.layer = layer
        self.namespace = namespace
        self.model = model
        self.ttl = ttl
        self.tags = tags
        self.clock = store.clock
        self.meter = store.counters.meter(layer)
        self._obeys_refresh = layer in (Layer.FUNCTION, Layer.ANSWER)

    def key(self, *parts: bytes | str) -> str:
        return derive_key(self.layer, ANONYMOUS, self.namespace, *parts)

    def keys_under(self, *parts: bytes | str) -> Callable[[bytes], str]:
        """For many keys that differ in one last part: the others are hashed once."""
        seed = blake3(self.key(*parts).encode()).digest()
        return lambda last: blake3(last, key=seed).hexdigest(KEY_BYTES)

    def get(self, key: str) -> Entry | None:
        return self._used(self.store.peek(key) or self.store.get(key))

    async def aget(self, key: str) -> Entry | None:
        return self._used(self.store.peek(key) or (await self.store.aget_many((key,)))[0])

    def get_many(self, keys: Sequence[str]) -> list[Entry | None]:
        now = self.clock()
        found = [
            entry if entry and self._is_fresh(entry, now) else None for entry in self.store.get_many(keys)
        ]
        if self.tags and (untagged := [entry.key for entry in found if entry and self._lacks_tags(entry)]):
            self.store.add_tags(untagged, self.tags)
        return found

    def entry(self, key: str, value: bytes, began_at: float, seconds: float, **fields: Any) -> Entry:
        until = self.clock() + self.ttl
        return Entry(
            key=key,
            layer=fields.pop("layer", self.layer),
            value=value,
            created_at=began_at,
            fresh_until=until,
            keep_until=until,
            namespace=self.namespace,
            model=self.model,
            tags=self.tags,
            seconds=seconds,
            **fields,
        )

    def put(self, entries: Sequence[Entry], seconds: float) -> None:
        if entries and self.ttl:
            self.store.put_many(entries)
            if seconds > WORTH_A_WRITE_SECONDS:
                write_through(self.store)

    async def aput(self, entries: Sequence[Entry], seconds: float) -> None:
        self.put(entries, 0)
        if entries and seconds > WORTH_A_WRITE_SECONDS:
            await asyncio.to_thread(write_through, self.store)

    def _used(self, entry: Entry | None) -> Entry | None:
        if entry is None or not self._is_fresh(entry, self.clock()):
            return None
        if entry.tags != self.tags and self._lacks_tags(entry):
            self.store.add_tags((entry.key,), self.tags)
        return entry

    def _is_fresh(self, entry: Entry, now: float) -> bool:
        if self._obeys_refresh and entry.created_at <= refreshing_since.get():
            return False
        # The entry may come from a run with a longer TTL than this one's.
        return entry.pinned or (now < entry.fresh_until and now < entry.created_at + entry.seconds + self.ttl)

    def _lacks_tags(self, entry: Entry) -> bool:
        return any(tag not in entry.tags for tag in self.tags)
