"""The keys and values in Redis. A change to them needs a new version in FORMATS.

Entries are spread over 16 shards. A shard's keys share a hash slot, so a script changes an entry and its
bookkeeping in one step, on a cluster too. After `PREFIX:{TAG}:` a shard has:

    e:KEY                an entry: time written, length of labels, labels, length of head, head, body
    c:KEY                the keys of its children
    lease:NAME           its holder
    purges               recent purges, by time; every shard has them all
    sizes, expiry        the size and owner of each entry, and when it expires
    lru:OWNER:LAYER      keys by last use; OWNER is a tenant's label, or empty for everyone
    usage:OWNER          entries and bytes by layer

The first shard also has `marks`, `feed`, `counts` and `documents`. Purges match on the entries' own labels,
so they are complete even if the server has evicted the bookkeeping.
"""

from functools import lru_cache
from urllib.parse import quote

from blake3 import blake3
from xxhash import xxh3_64_intdigest

from rehit.core.entry import Entry, Selector
from rehit.stores.records import Record

FORMATS = ("1",)

# Hash tags whose slots lie evenly over a cluster's range.
TAGS = (18, 3, 65, 157, 19, 2, 64, 141, 111, 23, 70, 49, 107, 0, 66, 48)
SHARDS = range(len(TAGS))
HOME = 0

_TIME_DIGITS = 20
_LABELS_START = _TIME_DIGITS + 8


def shard_of(key: str) -> int:
    return xxh3_64_intdigest(key.encode("utf-8", "surrogatepass")) % len(TAGS)


class Layout:
    """Names the Redis keys of entries, and packs and unpacks their values.

    Labels are keyed hashes, so Redis holds no tenant, namespace, model or tag outside a record.
    """

    def __init__(self, prefix: str, secret: bytes) -> None:
        self.bases = [f"{prefix}:{{{tag}}}:" for tag in TAGS]
        self.entry_pattern = f"{prefix}:{{*}}:e:*"
        self._shards = {base: shard for shard, base in enumerate(self.bases)}
        self._key = blake3(secret, derive_key_context="rehit 1 redis labels").digest()
        self._shared_labels = lru_cache(maxsize=4096)(self._scope_labels)

    def name_of(self, key: str) -> str:
        return f"{self.bases[shard_of(key)]}e:{key}"

    def key_in(self, name: bytes) -> str | None:
        base, _, key = name.decode("utf-8", "replace").partition("}:e:")
        return key if self._shards.get(base + "}:") == shard_of(key) else None

    def owner(self, tenant: str | None) -> str:
        return "" if tenant is None else self._label("tenant", tenant)

    def lru_name(self, tenant: str | None, layer: str) -> str:
        """The name of an LRU list within a shard. A tenant of None means all tenants."""
        return f"lru:{self.owner(tenant)}:{layer_name(layer)}"

    def labels_of(self, entry: Entry) -> str:
        shared = self._shared_labels(
            entry.layer, entry.tenant, entry.namespace, entry.model, tuple(entry.tags)
        )
        parent = f"{self._label('key', entry.parent)} " if entry.parent else ""
        return f"{shared}{self._label('key', entry.key)} {parent}"

    def terms_of(self, selector: Selector) -> str:
        """The labels that an entry must all have to match the selector, the rarest first."""
        fields = [("key", selector.key), *(("tag", tag) for tag in selector.tags)]
        fields += [("namespace", selector.namespace), ("tenant", selector.tenant), ("model", selector.model)]
        terms = [self._label(field, value) for field, value in fields if value is not None]
        if selector.layer is not None:
            terms.append(f"l:{layer_name(selector.layer)}")
        return " ".join(terms if selector.pinned is None else [*terms, pin_label(selector.pinned)])

    def pack(self, entry: Entry, record: Record, written_at: float) -> bytes:
        labels = self.labels_of(entry)
        header = f"{written_at:0{_TIME_DIGITS}.6f}{len(labels):08d}{labels}{len(record.head):08d}"
        return b"".join((header.encode(), record.head, record.body))

    def _scope_labels(
        self, layer: str, tenant: str, namespace: str, model: str, tags: tuple[str, ...]
    ) -> str:
        fields = [("tenant", tenant), ("namespace", namespace), ("model", model), *(("tag", t) for t in tags)]
        return f" l:{layer_name(layer)} " + "".join(f"{self._label(*field)} " for field in fields)

    def _label(self, field: str, value: str) -> str:
        return blake3(f"{field}={value}".encode("utf-8", "surrogatepass"), key=self._key).hexdigest(10)


def pin_label(is_pinned: bool) -> str:
    """A label that is not stored with the others: whoever matches labels adds it."""
    return f"p:{int(is_pinned)}"


@lru_cache(maxsize=256)
def layer_name(layer: str) -> str:
    return quote(layer, safe="")


def unpack(value: bytes) -> tuple[float, bytes, bytes, bytes]:
    """The time written, the labels, the head and the body. Raises ValueError."""
    labels_end = _LABELS_START + int(value[_TIME_DIGITS:_LABELS_START])
    head_end = labels_end + 8 + int(value[labels_end : labels_end + 8])
    return (
        float(value[:_TIME_DIGITS]),
        value[_LABELS_START:labels_end],
        value[labels_end + 8 : head_end],
        value[head_end:],
    )


def stamp_of(value: bytes) -> bytes:
    """The bytes that differ between two writes of the same entry."""
    return value[:_LABELS_START]
