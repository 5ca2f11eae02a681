"""The size limit lives in the store."""

import pytest

import rehit
from rehit.stores import size_limit
from tests.stores.helpers import SECRET, Clock, sized

shared = pytest.mark.parametrize("kind", ["sqlite", "redis"])
UNSAID = {"max_bytes": 20_000, "uses_stored_limit": True}  # a default small enough to pass


def fill(store, count, name="k"):
    store.backing.put_many([sized(f"{name}{number}") for number in range(count)])
    return store.holdings()["answer"].entries


@shared
def test_an_unsaid_limit_is_the_stores(kind, place, opened):
    location = place(kind)
    with opened(location, max_bytes=100_000) as gateway:
        fill(gateway, 50)
    bare = opened(location, **UNSAID)
    assert fill(bare, 1, "bare") == 51
    assert 90 <= fill(bare, 100, "more") <= 100


@shared
def test_a_smaller_limit_yields_to_a_running_process_and_holds_once_that_has_gone(kind, place, opened):
    location, clock = place(kind), Clock()
    small = opened(location, max_bytes=10_000, clock=clock)
    with opened(location, max_bytes=100_000, clock=clock) as gateway:
        fill(gateway, 50)
        assert fill(small, 1, "during") == 51
    assert fill(small, 1, "restart") == 52
    clock.skipped = 100
    small.backing._limit.confirm()
    assert fill(small, 11, "after") <= 10


@shared
def test_a_process_that_only_reads_does_not_lower_the_limit(kind, place, opened):
    location = place(kind)
    with opened(location, max_bytes=100_000) as gateway:
        fill(gateway, 50)
    opened(location, max_bytes=5000).close()
    assert fill(opened(location, **UNSAID), 1, "bare") == 51


def test_a_bare_cache_takes_the_stored_limit(tmp_path, opened):
    with opened(tmp_path, max_bytes=10_000, secret=None) as gateway:
        fill(gateway, 5)
    with rehit.Cache(tmp_path) as cache:
        assert fill(cache._store, 50) <= 10


def test_a_store_that_names_no_limit_keeps_what_it_holds(tmp_path, opened, monkeypatch):
    with opened(tmp_path, max_bytes=100_000, secret=SECRET) as old:
        fill(old, 50)
    with opened(tmp_path, secret=SECRET, **UNSAID) as store:
        store.documents.update("size-limit.1", lambda _: None)
    monkeypatch.setattr(size_limit, "DEFAULT_MAX_BYTES", 20_000)
    assert fill(opened(tmp_path, secret=SECRET, **UNSAID), 1, "bare") == 51
