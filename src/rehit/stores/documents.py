"""Small named values that a store keeps about itself, such as its size limit and its history."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from rehit.core.entry import FOREVER, Entry, Layer, Selector
from rehit.core.keys import derive_key
from rehit.stores import lifecycle
from rehit.stores.base import Store, StoreBusyError

# Exists once every entry that names an end user has that user's tag, which those of release 0.1.0 lack.
END_USERS_TAGGED = "end-users-tagged.1"

_OWNER = "rehit"
_LEASE_SECONDS = 5.0

Edit = Callable[[bytes | None], bytes | None]  # None stands for a document that does not exist


class Documents:
    """Keeps documents in this process. A store that processes share has a subclass.

    A document is not an entry: no purge, limit or export covers it. Its name ends in its format's version.
    """

    def __init__(self) -> None:
        self._documents: dict[str, bytes] = {}
        self._new_lock()
        lifecycle.on_fork(child=self._new_lock)

    def names(self) -> list[str]:
        return list(self._documents)

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        return list(map(self._documents.get, names))

    def update(self, name: str, edit: Edit) -> None:
        """Replace a document atomically. `edit` may be called again if another process comes first."""
        with self._lock:
            if (edited := edit(self._documents.get(name))) is None:
                self._documents.pop(name, None)
            else:
                self._documents[name] = edited

    def _new_lock(self) -> None:
        self._lock = threading.Lock()


class EntryDocuments(Documents):
    """For a third party's store, which has no place for documents: each is a pinned entry."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock

    def names(self) -> list[str]:
        return [entry.meta["name"] for entry in self._store.scan(Selector(layer=Layer.ROUTE, tenant=_OWNER))]

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        return [entry.value if entry else None for entry in self._store.get_many(list(map(_key_of, names)))]

    def update(self, name: str, edit: Edit) -> None:
        key, holder = _key_of(name), os.urandom(8).hex()
        if not self._store.lease(key, holder, _LEASE_SECONDS):
            raise StoreBusyError(f"another process is changing {name}")
        try:
            if (edited := edit(self.read([name])[0])) is None:
                self._store.delete([key])
                return
            times: dict[str, Any] = {
                "created_at": self._clock(),
                "fresh_until": FOREVER,
                "keep_until": FOREVER,
            }
            self._store.put(
                Entry(
                    key=key,
                    layer=Layer.ROUTE,
                    tenant=_OWNER,
                    value=edited,
                    pinned=True,
                    meta={"name": name},
                    **times,
                )
            )
        finally:
            self._store.release(key, holder)


def _key_of(name: str) -> str:
    return derive_key(Layer.ROUTE, _OWNER, "", name)
