import asyncio
import threading

import pytest


def test_only_missing_items_are_computed_in_parallel_and_order_is_kept(cache):
    calls, together = [], threading.Barrier(2, timeout=60)

    @cache.memoize(version=1)
    def generate(spec, style="plain"):
        calls.append(spec)
        if spec != "b":
            together.wait()
        return [spec, style]

    generate("b", style="terse")
    results = generate.batch(["a", "b", "c", "a"], style="terse")
    assert results == [[spec, "terse"] for spec in "abca"] and results[0] is not results[3]
    assert sorted(calls) == ["a", "b", "c"]
    assert generate("c", "terse") == ["c", "terse"] and generate.batch([]) == [] and len(calls) == 3


def test_only_valid_results_are_stored(cache):
    calls = []

    @cache.memoize(validate=str.isidentifier)
    def generate(spec):
        calls.append(spec)
        return spec

    assert generate.batch(["ok", "not ok"]) == generate.batch(["ok", "not ok"]) == ["ok", "not ok"]
    assert sorted(calls) == ["not ok", "not ok", "ok"]


def test_a_retry_gets_past_the_caches_inside(cache):
    replies = ["fine", "bad reply"]
    ask = cache.memoize(lambda prompt: replies.pop(), version=1)
    generate = cache.memoize(lambda spec: ask(spec), validate=str.isidentifier, retries=2)
    assert generate.batch(["a"]) == ["fine"] and ask("a") == "fine"


def test_a_changed_validator_does_not_get_results_that_it_never_saw(cache):
    replies = ["long enough", "short"]

    def generate(spec):
        return replies.pop()

    lax = cache.memoize(generate, validate=lambda reply: len(reply) > 1)
    strict = cache.memoize(generate, validate=lambda reply: len(reply) > 6)
    assert (lax("a"), strict("a")) == ("short", "long enough")


def test_one_failure_loses_no_other_item(cache):
    calls = []

    @cache.memoize
    def invert(x):
        calls.append(x)
        return 1 / x

    with pytest.raises(ZeroDivisionError):
        invert.batch([0, 1, 2], workers=1)
    assert invert.batch([1, 2]) == [1, 0.5] and calls == [0, 1, 2]


async def test_the_async_form_keeps_to_its_workers(cache):
    running, peaks = [], []

    async def is_even(x):
        return x % 2 == 0

    @cache.memoize(validate=is_even)
    async def echo(x):
        running.append(x)
        peaks.append(len(running))
        await asyncio.sleep(0.01)
        running.remove(x)
        return x

    assert await echo.batch(range(8), workers=3) == await echo.batch(range(8), workers=3) == list(range(8))
    assert max(peaks) == 3 and len(peaks) == 12
