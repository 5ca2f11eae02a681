import json

import pytest

import rehit
from rehit.admin.purging import purge, purge_and_report
from rehit.core.entry import Selector
from rehit.pipeline.request.credentials import user_tag
from rehit.stores.documents import END_USERS_TAGGED
from tests.stores.conftest import *  # noqa: F403
from tests.stores.helpers import entry, files_of, keys_in

pytestmark = pytest.mark.usefixtures("no_outside_settings")
every_store = pytest.mark.parametrize("kind", ["memory", "sqlite", "redis"])


@every_store
def test_a_purge_by_model_spares_pinned_entries_and_says_so(kind, place, opened):
    store = opened(place(kind), memory_bytes=0)
    store.put_many([entry("plain", model="m"), entry("pin", model="m", pinned=True), entry("other")])
    assert purge_and_report(store, model="m") == {"purged": 1, "layers": {"answer": 1}, "pinned_spared": 1}
    assert keys_in(store.get_many(["plain", "pin", "other"])) == ["other", "pin"]
    assert purge_and_report(store, model="m", pinned=True) == {"purged": 1, "layers": {"answer": 1}}


@every_store
@pytest.mark.parametrize(
    "filters", [{"all": True}, {"namespace": "n"}, {"model": "m", "tag": "t"}, {"model": "m", "key": "pin"}]
)
def test_other_purges_spare_nothing(kind, filters, place, opened):
    store = opened(place(kind))
    store.put(entry("pin", model="m", namespace="n", tags=("t",), pinned=True))
    assert purge(store, **filters) == {"answer": 1}


def test_all_stays_inside_the_namespace_of_a_cache(tmp_path, caplog):
    with rehit.Cache(tmp_path, namespace="a") as inside, rehit.Cache(tmp_path) as whole:
        inside._store.put_many([entry("a", namespace="a"), entry("b", namespace="b"), entry("none")])
        assert inside.purge(all=True) == 1 and "namespace 'a'" in caplog.text
        assert whole.purge(all=True) == 2


@every_store
def test_erasing_an_end_user_takes_tagged_entries_and_those_that_only_name_the_user(kind, place, opened):
    store = opened(place(kind))
    store.documents.update(END_USERS_TAGGED, lambda _: None)  # as in a store of 0.1.0
    named = [{"user": "ann"}, {"safety_identifier": "ann"}, {"metadata": {"user_id": "ann"}}, {"user": "bo"}]
    store.put_many([entry(f"old{n}", request=json.dumps(body).encode()) for n, body in enumerate(named)])
    store.put_many([entry("new", tags=(user_tag(store.secret, "ann"),)), entry("junk", request=b"[1")])
    assert purge(store, user="ann") == {"answer": 4}
    assert keys_in(store.scan(Selector())) == ["junk", "old3"]
    assert kind != "sqlite" or b'"ann"' not in files_of(store.folder)


@every_store
def test_entries_with_a_ttl_of_never_outlast_any_time_and_can_be_evicted(kind, place, monkeypatch):
    monkeypatch.setenv("REHIT_SECRET", "secret")
    with rehit.Cache(place(kind), ttl="never", max_size="100KB") as cache:
        padded = cache.memoize(version="1")(lambda n: bytes(5000 + n))
        for n in range(50):
            padded(n)
        kept = list(cache._store.scan(Selector()))
        assert 0 < len(kept) <= 20 and all(found.is_fresh(4e11) and not found.pinned for found in kept)
