"""What every layer stores, whom it belongs to, and how a purge or a scan matches it."""

from typing import Any, Final

import msgspec

ANONYMOUS: Final = "anonymous"
FOREVER: Final = 1e12  # a time that never comes; unlike infinity, JSON can hold it
INTERNAL_TAG: Final = "rehit:"  # tags that rehit adds itself start with this; users' tags may not
FAQ_TAG: Final = f"{INTERNAL_TAG}faq"  # marks the operator's pinned rows
USER_TAG: Final = f"{INTERNAL_TAG}user:"  # followed by the fingerprint of an end user
OVERHEAD_BYTES: Final = 200  # what each entry counts toward a size limit, besides its value and request


class Layer:
    """The kinds of entry. The names are stored, so they never change."""

    ANSWER: Final = "answer"
    EMBEDDING: Final = "embedding"
    TRANSCRIPTION: Final = "transcription"
    TENSOR: Final = "tensor"
    FUNCTION: Final = "function"
    RETRIEVAL: Final = "retrieval"
    KV: Final = "kv"
    FEATURE: Final = "feature"
    SEMANTIC: Final = "semantic"  # question vectors and labels
    SKETCH: Final = "sketch"  # perceptual hashes
    ROUTE: Final = "route"  # which replica took a prompt
    READS: Final = "reads"  # which files and environment variables a cached function read

    AUXILIARY: Final = (SEMANTIC, SKETCH, ROUTE, READS)  # bookkeeping, left out of counts of entries


class Scope(msgspec.Struct, frozen=True, cache_hash=True):
    """Whom a request belongs to. Everything that the request stores carries these labels."""

    tenant: str = ANONYMOUS
    namespace: str = ""
    tags: tuple[str, ...] = ()
    may_store: bool = True  # False under `no-store` or a rule: leave nothing behind
    ttl_seconds: float | None = None  # the caller's TTL, if any, which also limits KV pages


class Entry(msgspec.Struct, kw_only=True, gc=False):
    """One cached value, with its owner, its times and what it cost to make.

    Do not change an entry after putting it, because tiers share the object. Times are Unix seconds.
    Encryption covers `value`, `request` and `meta`. Nothing confidential goes in the other fields.
    """

    key: str
    layer: str
    value: bytes
    created_at: float
    fresh_until: float
    keep_until: float  # after `fresh_until` and before this, it may be served as stale
    tenant: str = ANONYMOUS
    namespace: str = ""
    model: str = ""
    tags: tuple[str, ...] = ()
    parent: str = ""  # the key of the entry that this one describes; both are purged together
    cost: float = 0.0  # what making it again would cost: money where that is known, else 0
    seconds: float = 0.0  # how long it took to make
    pinned: bool = False  # never evicted and never expires
    cipher: str = ""  # the id of the encryption key that it was read under
    request: bytes | None = None
    meta: dict[str, Any] = {}  # JSON values that the layer needs in order to read `value`

    @property
    def size(self) -> int:
        """What the entry counts toward a size limit."""
        return len(self.value) + len(self.request or b"") + OVERHEAD_BYTES

    def is_fresh(self, now: float) -> bool:
        return now < self.fresh_until or self.pinned

    def is_kept(self, now: float) -> bool:
        return now < self.keep_until or self.pinned


class Selector(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Matches the entries that agree with every field that is set. With none set, it matches all."""

    key: str | None = None  # also matches the entries whose parent it is
    layer: str | None = None
    tenant: str | None = None
    namespace: str | None = None
    model: str | None = None
    tags: tuple[str, ...] = ()
    pinned: bool | None = None

    @property
    def is_erasure(self) -> bool:
        """Whether it covers everything, or all that a tenant, credential, end user or namespace has."""
        is_narrowed = any(field is not None for field in (self.key, self.layer, self.model, self.pinned))
        return not is_narrowed and all(tag.startswith(INTERNAL_TAG) for tag in self.tags)

    def matches(self, entry: Entry) -> bool:
        return (
            (self.key is None or self.key in (entry.key, entry.parent))
            and self.layer in (None, entry.layer)
            and self.tenant in (None, entry.tenant)
            and self.namespace in (None, entry.namespace)
            and self.model in (None, entry.model)
            and self.pinned in (None, entry.pinned)
            and all(tag in entry.tags for tag in self.tags)
        )
