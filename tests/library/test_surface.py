"""What the library's objects show to users."""

import asyncio

import rehit


def test_the_public_attributes():
    def shown(value):
        return " ".join(name for name in dir(value) if not name.startswith("_"))

    with rehit.Cache("memory") as cache:
        for function in (len, asyncio.sleep):
            assert shown(cache.memoize(function)) == "batch clear invalidate refresh"
            assert shown(cache.embedder(function)) == "profile sync"
            assert shown(cache.retriever(function, name="docs")) == "version"
