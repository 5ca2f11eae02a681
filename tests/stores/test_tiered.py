"""The memory tier and the write queue, and how they stay true beside other processes."""

import asyncio
import gc
import threading
import weakref

import pytest

from rehit.core.entry import Selector
from rehit.stores.base import Lost, Purged, Removed, Written
from rehit.stores.factory import open_store
from tests.stores.helpers import Clock, entry, keys_in, sized
from tests.stores.servers import wait_for


@pytest.fixture(params=["sqlite", "redis", "cluster"])
def pair(request, place, opened):
    location = place(request.param)
    return opened(location), opened(location)


def in_both_tiers(pair, *entries):
    pair[0].put_many(entries)
    pair[0].flush()
    keys = [item.key for item in entries]
    for store in pair:
        store.flush()
        wait_for(lambda store=store: all(store.get_many(keys)) and all(map(store.peek, keys)))


def test_a_put_is_seen_here_at_once_and_elsewhere_unprompted(pair):
    here, there = pair
    in_both_tiers(pair, entry("k", b"first"))
    here.put(entry("k", b"second"))
    assert here.get("k").value == b"second"
    wait_for(lambda: there.get("k").value == b"second")


def test_a_purge_reaches_every_tier_and_listener_and_counts_truly(pair):
    here, there = pair
    in_both_tiers(pair, entry("k"), entry("vector", layer="semantic", parent="k"), entry("k2"))
    heard_here, heard_there = [], []
    here.subscribe(heard_here.append)
    there.subscribe(heard_there.append)
    assert here.purge(Selector(key="k")) == {"answer": 1, "semantic": 1}
    assert isinstance(heard_here[0], Purged)
    assert sorted(heard_here[1:]) == [Removed("k", "answer"), Removed("vector", "semantic")]
    wait_for(lambda: heard_there[1:] == heard_here[1:])
    for store in pair:
        assert keys_in(store.get_many(["k", "vector", "k2"])) == ["k2"]


def test_a_put_and_a_tag_queued_in_another_process_do_not_outlive_a_purge(pair):
    here, there = pair
    in_both_tiers(pair, entry("tagged later"))
    with there._writer.lock:
        there.put(entry("queued", tags=("t",)))
        there.add_tags(["tagged later"], ["t"])
        here.purge(Selector(tags=("t",)))
    there.flush()
    here.flush()
    for store in pair:
        assert store.get_many(["queued", "tagged later"]) == [None, None]


def test_a_process_that_was_paused_catches_up_before_it_serves(pair):
    here, there = pair
    in_both_tiers(pair, entry("k"))
    with there._threads.delivering:  # holds up its watcher, as a pause would
        wait_for(lambda: there.peek("k") is None)
        here.purge(Selector(key="k"))
        assert there.get("k") is None


async def test_whoever_takes_a_lease_next_finds_what_was_made_under_it(pair):
    here, there = pair
    assert await here.alease("k", "here", 600)
    assert not await there.alease("k", "there", 600)
    await here.aput_many([entry("k")])
    await here.arelease("k", "here")
    await asyncio.to_thread(wait_for, lambda: there.lease("k", "there", 600))
    assert all(await there.aget_many(["k"]))


async def test_reads_that_go_together_each_get_their_own_and_one_may_leave(opened, place):
    store = opened(place("redis"), memory_bytes=0)
    store.backing.put_many([entry(f"k{number}") for number in range(0, 40, 2)])
    reads = [asyncio.create_task(store.aget_many([f"k{number}", f"k{number + 1}"])) for number in range(39)]
    await asyncio.sleep(0)
    reads[0].cancel()
    found = await asyncio.gather(*reads[1:])
    assert [keys_in(pair) for pair in found] == [[f"k{number + number % 2}"] for number in range(1, 39)]


def test_an_import_restores_what_was_purged_before(pair):
    exported = [entry("purged", tags=("t",)), entry("other")]
    pair[0].purge(Selector(tags=("t",)))
    assert pair[0].restore(exported) == [True, True]
    assert pair[1].get("purged")
    assert pair[1].get("other").created_at == exported[1].created_at


def test_one_store_serves_two_event_loops(pair):
    for key in "ab":
        asyncio.run(pair[0].aput_many([entry(key)]))
        pair[0].flush()
        assert all(asyncio.run(pair[1].aget_many([key])))


@pytest.mark.parametrize(("method", "keys"), [("get", "k"), ("get_many", ["k"])])
def test_a_read_that_a_purge_overtook_is_not_promoted(opened, tmp_path, monkeypatch, method, keys):
    store = opened(tmp_path)
    store.backing.put(entry("k"))
    read = getattr(store.backing, method)
    monkeypatch.setattr(store.backing, method, lambda keys: (read(keys), store.purge(Selector(key="k")))[0])
    assert getattr(store, method)(keys)
    assert store.peek("k") is None


def test_the_tier_is_bounded_keeps_ttls_and_leaves_pages_to_the_engine(opened, tmp_path):
    clock = Clock()
    store = opened(tmp_path, memory_bytes=5000, clock=clock)
    keys = [f"k{number}" for number in range(10)]
    store.put_many([*(sized(key, ttl=600) for key in keys), entry("page", layer="kv")])
    wait_for(lambda: keys_in(map(store.peek, [*keys, "page"])) == keys[5:])
    assert store.get("page")
    clock.skipped = 601
    assert store.peek("k9") is None


def test_with_the_tier_off_a_put_is_still_seen_at_once(opened, tmp_path):
    store = opened(tmp_path, memory_bytes=0)
    with store._writer.lock:
        store.put(entry("k"))
        assert store.get("k")
    store.flush()
    assert store.get("k")
    assert store.peek("k") is None


def test_an_entry_that_cannot_be_encoded_holds_up_no_other(opened, tmp_path):
    store = opened(tmp_path)
    odd = [entry("\ud800"), entry("tag", tags=("\ud800",)), entry("meta", meta={"x": object()})]
    store.put_many([*odd, entry("sound")])
    store.flush()
    store.add_tags(["sound"], ["\ud800"])
    store.flush()
    assert keys_in(store.scan(Selector())) == ["sound"]
    assert store.problem is None


def test_a_failing_listener_stops_no_other_and_one_can_leave(opened):
    store = opened("memory")
    heard = []
    store.subscribe(lambda change: 1 / 0)
    leave = store.subscribe(heard.append)
    store.put(entry("heard"))
    store.flush()
    leave()
    store.put(entry("unheard"))
    store.flush()
    assert heard == [Written("heard", "answer")]


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_follower_that_the_feed_has_left_behind_is_told(opened, place, monkeypatch, kind):
    for module in ("sqlite.maintenance", "redis.session"):
        monkeypatch.setattr(f"rehit.stores.{module}.FEED_SECONDS", 0)
    store = opened(place(kind))
    cursor, _ = store.changes(None)
    wait_for(lambda: store.put(entry("k")) and store.changes(cursor)[1] == [Lost()])


def test_after_missed_changes_queued_work_waits_for_the_stores_verdict(opened, tmp_path):
    store = opened(tmp_path)
    in_flight = entry("in flight")
    with store._writer.lock:
        store.put(entry("queued"))
        store._mirror.apply([Lost()])
        store.put_many([in_flight, entry("new")])
        assert keys_in(store.get_many(["queued", "in flight", "new"])) == ["new"]
    store.flush()
    assert all(store.get_many(["queued", "in flight"]))


def test_a_store_that_its_owner_forgets_ends_its_threads(tmp_path):
    before = set(threading.enumerate())
    forgotten = weakref.ref(open_store(tmp_path))
    wait_for(lambda: gc.collect() >= 0 and forgotten() is None and set(threading.enumerate()) <= before)


@pytest.mark.parametrize("memory_bytes", [0, 100_000])
def test_tags_given_to_a_queued_entry_count_for_a_purge(opened, tmp_path, memory_bytes):
    here, there = opened(tmp_path, memory_bytes=memory_bytes), opened(tmp_path)
    heard = []
    here.subscribe(heard.append)
    with here._writer.lock:
        here.put(entry("k"))
        for tag in "ab":
            here.add_tags(["k"], [tag])
        there.purge(Selector(tags=("a",)))
        wait_for(lambda: heard)
        assert here.get("k") is None


def test_a_memory_store_forgets_a_tenant_that_holds_nothing(opened):
    store = opened("memory", max_bytes=10_000, tenant_max_bytes=5000).backing
    for number in range(100):
        store.put(sized(f"k{number}", tenant=f"t{number}"))
    assert len(store._tenants) == store.holdings()["answer"].entries
    store.purge(Selector())
    assert not store._tenants
