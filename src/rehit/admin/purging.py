"""Validates purge filters and runs the purge, for the CLI, the admin route and the library."""

from typing import Any

from msgspec.structs import replace

from rehit.admin.end_users import tag_older_entries
from rehit.core.entry import Layer, Selector
from rehit.core.errors import InputError
from rehit.pipeline.request.credentials import credential_tag, user_tag
from rehit.stores.memory import MemoryStore
from rehit.stores.persistent import PersistentStore
from rehit.stores.tiered.store import TieredStore

FILTERS = ("key", "tag", "namespace", "model", "tenant", "credential", "user")


def purge(store: TieredStore, **filters: Any) -> dict[str, int]:
    """Erase the entries that match every filter given, in every layer. Returns counts by layer."""
    by_layer: dict[str, int] = purge_and_report(store, **filters)["layers"]
    return by_layer


def purge_and_report(
    store: TieredStore, *, all: bool = False, pinned: bool = False, **filters: str | None
) -> dict[str, Any]:
    """As `purge`. The report has `pinned_spared` if a purge by model left pinned entries in place."""
    selector = _selector(store, {name: value for name, value in filters.items() if value is not None}, all)
    if filters.get("user"):
        tag_older_entries(store)
    if pinned or selector.model is None or selector.key is not None or selector.tags:
        return purge_report(store.purge(selector))
    spared = [entry for entry in store.scan(replace(selector, pinned=True)) if entry.pinned]
    report = purge_report(store.purge(replace(selector, pinned=False)))
    if not spared:
        return report
    # A third party's store may not know `Selector.pinned`, and have removed them all the same.
    if not isinstance(store.backing, PersistentStore | MemoryStore):
        found = store.get_many([entry.key for entry in spared])
        store.restore([entry for entry, kept in zip(spared, found, strict=True) if kept is None])
    return report | {"pinned_spared": len(spared)}


def purge_report(by_layer: dict[str, int]) -> dict[str, Any]:
    return {"purged": total_of(by_layer), "layers": by_layer}


def total_of(by_layer: dict[str, int]) -> int:
    """The number of entries, leaving out auxiliary records that only describe other entries."""
    return sum(count for layer, count in by_layer.items() if layer not in Layer.AUXILIARY)


def _selector(store: TieredStore, given: dict[str, str], is_all: bool) -> Selector:
    for name, value in given.items():
        # An empty filter is most often an unset shell variable.
        if not isinstance(value, str) or not value.strip():
            raise InputError(f"the purge filter {name} must be text, and not empty")
    if is_all and given:
        raise InputError(f"a purge takes either all or filters, not all with {', '.join(given)}")
    if not is_all and not given:
        raise InputError(f"a purge needs a filter ({', '.join(FILTERS)}), or all to erase everything")
    tags = [given["tag"]] if "tag" in given else []
    for name, tag_of in (("credential", credential_tag), ("user", user_tag)):
        if name in given:
            tags.append(tag_of(store.secret, given[name]))
    return Selector(
        key=given.get("key"),
        tenant=given.get("tenant"),
        namespace=given.get("namespace"),
        model=given.get("model"),
        tags=tuple(tags),
    )
