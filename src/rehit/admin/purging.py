"""Validates purge filters and runs the purge, for the CLI, the admin route and the library."""

from rehit.core.entry import Layer, Selector
from rehit.core.errors import InputError
from rehit.pipeline.request.credentials import credential_tag
from rehit.stores.tiered.store import TieredStore

FILTERS = ("key", "tag", "namespace", "model", "tenant", "credential")


def purge(store: TieredStore, *, all: bool = False, **filters: str | None) -> dict[str, int]:
    """Erase the entries that match every filter given, in every layer. Returns counts by layer."""
    given = {name: value for name, value in filters.items() if value is not None}
    for name, value in given.items():
        # An empty filter is most often an unset shell variable.
        if not isinstance(value, str) or not value.strip():
            raise InputError(f"the purge filter {name} must be text, and not empty")
    if all and given:
        raise InputError(f"a purge takes either all or filters, not all with {', '.join(given)}")
    if not all and not given:
        raise InputError(f"a purge needs a filter ({', '.join(FILTERS)}), or all to erase everything")
    tags = [given.pop("tag")] if "tag" in given else []
    if credential := given.pop("credential", None):
        tags.append(credential_tag(store.secret, credential))
    return store.purge(Selector(**given, tags=tuple(tags)))


def purge_report(by_layer: dict[str, int]) -> dict[str, object]:
    return {"purged": total_of(by_layer), "layers": by_layer}


def total_of(by_layer: dict[str, int]) -> int:
    """The number of entries, leaving out auxiliary records that only describe other entries."""
    return sum(count for layer, count in by_layer.items() if layer not in Layer.AUXILIARY)
