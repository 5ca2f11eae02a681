"""Finds one entry by key, and describes it for `rehit inspect`."""

from datetime import UTC, datetime
from typing import Any

from rehit.core.entry import FOREVER, INTERNAL_TAG, Entry, Selector
from rehit.stores.tiered.store import TieredStore


def find_entry(store: TieredStore, key: str) -> Entry | None:
    """Unlike `get`, this does not count as a use, and a failing store raises."""
    if not key.isascii():
        return None
    return next((entry for entry in store.scan(Selector(key=key)) if entry.key == key), None)


def inspect(store: TieredStore, key: str) -> dict[str, Any] | None:
    if (entry := find_entry(store, key)) is None:
        return None
    return {
        "key": entry.key,
        "layer": entry.layer,
        "tenant": entry.tenant,
        "namespace": entry.namespace,
        "model": entry.model,
        "tags": [tag for tag in entry.tags if not tag.startswith(INTERNAL_TAG)],
        "created_at": _iso_time(entry.created_at),
        "fresh_until": None if entry.pinned else _iso_time(entry.fresh_until),
        "fresh": entry.is_fresh(store.clock()),
        "pinned": entry.pinned,
        "bytes": entry.size,
        "cost": entry.cost or None,
        "seconds": round(entry.seconds, 6),
        "meta": entry.meta,
        "request": _text(entry.request),
        "value": _text(entry.value),
    }


def _iso_time(seconds: float) -> str | None:
    if not 0 <= seconds < FOREVER / 5:  # outside the range of a date
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _text(data: bytes | None) -> str | None:
    """None for vectors, tensors and other bytes that are not text."""
    try:
        return None if data is None or b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None
