"""Small named values that a store keeps about itself, such as its size limit and its history."""

import threading
from collections.abc import Callable, Sequence

from rehit.stores import lifecycle

# Exists once every entry that names an end user has that user's tag, which those of release 0.1.0 lack.
END_USERS_TAGGED = "end-users-tagged.1"

Edit = Callable[[bytes | None], bytes | None]  # None stands for a document that does not exist


class Documents:
    """Keeps documents in this process. SQLite and Redis have subclasses, which every process shares.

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
