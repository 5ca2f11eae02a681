"""A store's documents, in a hash of the first shard."""

import hashlib
import random
import time
from collections.abc import Sequence

from rehit.stores.base import StoreBusyError
from rehit.stores.documents import Documents, Edit
from rehit.stores.redis import scripts
from rehit.stores.redis.layout import HOME
from rehit.stores.redis.shards import Shards

_ATTEMPTS = 8


class RedisDocuments(Documents):
    def __init__(self, shards: Shards) -> None:
        self._shards, self._hash = shards, shards.layout.bases[HOME] + "documents"

    def names(self) -> list[str]:
        return [name.decode() for name in self._shards.nodes.run([(HOME, ("HKEYS", self._hash))])[0]]

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        return self._shards.nodes.run([(HOME, ("HGET", self._hash, name)) for name in names])

    def update(self, name: str, edit: Edit) -> None:
        for attempt in range(_ATTEMPTS):
            (old,) = self.read([name])
            if (new := edit(old)) == old:
                return
            digest = hashlib.sha1(old or b"", usedforsecurity=False).hexdigest()
            swap = self._shards.script(scripts.SWAP, HOME, name, digest, new or b"", name="documents")
            if self._shards.nodes.run([swap])[0]:
                return
            time.sleep(random.random() * 0.002 * 2**attempt)
        raise StoreBusyError(f"other processes kept changing {name} in Redis")
