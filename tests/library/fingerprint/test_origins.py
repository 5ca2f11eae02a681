"""rehit's own objects hash as they did in release 0.1.0, so functions that hold them keep their keys."""

import rehit
from rehit.library.fingerprint import value_digest


def test_library_objects_keep_their_released_hash():
    with rehit.Cache("memory") as cache:
        wrappers = [cache.memoize(len), cache.embedder(len, model="m"), cache.retriever(len, name="n")]
        assert value_digest([cache, cache.purge, *wrappers]) == "47094de4b780fcc262611272abebf4008931b6b1"
