"""What the library's objects show to users, and what they put into users' keys."""

import asyncio

import rehit
from rehit.library.fingerprint import value_digest


def test_the_public_attributes():
    def shown(value):
        return " ".join(name for name in dir(value) if not name.startswith("_"))

    with rehit.Cache("memory") as cache:
        for function in (len, asyncio.sleep):
            assert shown(cache.memoize(function)) == "batch refresh"
            assert shown(cache.embedder(function)) == "profile sync"
            assert shown(cache.retriever(function, name="docs")) == "version"


def test_our_objects_count_in_a_key_as_they_did_in_the_first_release():
    """The key of a function that uses one holds the module and name of its class or wrapper."""
    with rehit.Cache("memory") as cache:
        held = [cache]
        for function in (len, asyncio.sleep):
            memoized, embed = cache.memoize(function), cache.embedder(function, model="m")
            held += [memoized, memoized.refresh, memoized.batch, embed, embed.sync, embed.profile]
            held.append(cache.retriever(function, name="docs"))
        assert value_digest(held) == "b341f51f5b23446c1be1d0f165ecbda802928c00"
