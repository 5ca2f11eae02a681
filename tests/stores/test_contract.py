"""What every store promises, bare and behind the memory tier."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import msgspec
import pytest

from rehit.core.entry import Selector
from rehit.stores.base import Holding, Purged, Removed, Written
from tests.stores.helpers import OLD_KEY, Clock, entry, keys_in, sized
from tests.stores.servers import wait_for

KINDS = [f"{kind}{form}" for kind in ("memory", "sqlite", "redis", "cluster") for form in ("", "-tiered")]


@pytest.fixture(params=[*KINDS, "sqlite-encrypted", "redis-encrypted"])
def make(request, place, opened):
    kind, _, form = request.param.partition("-")

    def make_store(**options):
        store = opened(place(kind), encryption_key=OLD_KEY if form == "encrypted" else None, **options)
        assert store.problem is None
        return store if form == "tiered" else store.backing

    make_store.kind = kind
    return make_store


def settle(store):
    getattr(store, "flush", store.maintain)()


def everything(store):
    return keys_in(store.scan(Selector()))


def test_every_field_comes_back(make):
    store = make()
    full = entry(
        "k é", bytes(range(256)), ttl=60, layer="embedding", tenant="t", namespace="n\n'é", model="m",
        tags=("b", "a %"), parent="p", cost=0.25, seconds=1.5, pinned=True, request=b"{}",
        meta={"x": [1, None]},
    )  # fmt: skip
    assert store.put_many([full, entry("empty", b"")]) == [True, True]
    settle(store)
    found = store.get_many(["absent", "k é", "empty", "k é"])
    assert found[0] is None
    assert [msgspec.structs.replace(found[index], cipher="") for index in (1, 3)] == [full, full]
    assert (found[2].value, found[2].request) == (b"", None)
    assert (store.get_many([]), store.put_many([])) == ([], [])


async def test_async_calls_and_large_batches(make):
    store = make()
    keys = [f"k{number}" for number in range(700)]
    assert all(await store.aput_many([entry(key, key.encode()) for key in keys]))
    settle(store)
    assert [found.value.decode() for found in await store.aget_many(keys)] == keys
    assert everything(store) == sorted(keys)


def test_the_last_put_wins_and_is_counted_once(make):
    store = make()
    store.put_many([sized("k", 1000, tags=("old",)), sized("k", 2000, tags=("old",))])
    settle(store)
    store.put(sized("k", 3000, layer="tensor"))
    assert store.get("k").size == 3000
    assert store.holdings() == {"tensor": Holding(1, 3000)}
    assert store.purge(Selector(tags=("old",))) == {}


def test_neither_hits_nor_promotion_renew_a_ttl(make):
    clock = Clock()
    store = make(clock=clock)
    store.put_many([entry("k", ttl=600), entry("pinned", ttl=600, pinned=True)])
    store.put(entry("stale", ttl=600, keep_until=clock() + 6000))
    for clock.skipped, is_hit in ((300, True), (550, True), (601, False)):
        assert (store.get("k") is not None) == is_hit
        settle(store)
    assert everything(store) == ["pinned", "stale"]
    assert not store.get("stale").is_fresh(clock())


def test_expired_entries_that_nobody_reads_are_reclaimed(make):
    clock = Clock()
    store = make(clock=clock)
    store.put_many([entry(f"k{number}", ttl=600) for number in range(50)])
    assert store.holdings()["answer"].entries == 50
    clock.skipped = 601
    wait_for(lambda: store.holdings() == {})


@pytest.mark.parametrize("eviction", ["lru", "auto"])
def test_the_limit_holds_and_what_is_used_or_pinned_stays(make, eviction):
    store = make(max_bytes=40_000, eviction=eviction)
    store.put_many([sized("pinned", pinned=True), sized("hot")])
    for batch in range(30):
        assert store.get("hot")
        store.put_many([sized(f"k{batch}.{number}") for number in range(4)])
    settle(store)
    assert 30_000 <= store.holdings()["answer"].bytes <= 40_000
    kept = everything(store)
    assert {"pinned", "hot", "k29.3"} <= set(kept)
    assert len(kept) == store.holdings()["answer"].entries
    assert keys_in(store.get_many([f"k{batch}.0" for batch in range(30)])) == [
        k for k in kept if k.endswith(".0")
    ]


def test_an_entry_over_the_limit_is_refused_and_evicts_nothing(make):
    store = make(max_bytes=10_000)
    assert store.put_many([sized("small"), sized("large", 20_000)]) == [True, False]
    assert everything(store) == ["small"]


def test_pages_cannot_crowd_out_answers(make):
    store = make(max_bytes=60_000)
    store.put_many([sized(f"a{number}") for number in range(20)])
    for number in range(30):
        store.put(sized(f"page{number}", 5000, layer="kv"))
    holdings = store.holdings()
    assert holdings["answer"].entries == 20
    assert 30_000 <= holdings["kv"].bytes <= 40_000
    for number in range(0, 60, 4):
        store.put_many([sized(f"b{number + offset}") for offset in range(4)])
    assert 15_000 <= store.holdings()["kv"].bytes <= 20_000


def test_a_tenant_over_its_quota_evicts_only_its_own(make):
    store = make(tenant_max_bytes=5000, tenant_quotas={"big": 8000})
    store.put(sized("quiet", tenant="quiet"))
    for number in range(12):
        store.put_many([sized(f"{tenant}{number}", tenant=tenant) for tenant in ("noisy", "big")])
    held = {tenant: keys_in(store.scan(Selector(tenant=tenant))) for tenant in ("quiet", "noisy", "big")}
    assert held["quiet"] == ["quiet"]
    assert len(held["noisy"]) in (4, 5)
    assert len(held["big"]) in (7, 8)
    assert "noisy11" in held["noisy"]
    assert not store.put(sized("too large", 6000, tenant="noisy"))


LABELLED = {
    "a": {"tenant": "t", "namespace": "x", "tags": ("red", "round")},
    "b": {"tenant": "t", "namespace": "xy", "tags": ("red",), "model": "m", "pinned": True},
    "c": {"tenant": "u", "namespace": "x", "tags": ("redder", 'r"\n'), "layer": "kv"},
    "d": {"tenant": "", "tags": ("%", "*")},
}


@pytest.mark.parametrize(
    ("selector", "picked"),
    [
        (Selector(), "abcd"),
        (Selector(key="a"), "a"),
        (Selector(key="a", tenant="u"), ""),
        (Selector(namespace="x"), "ac"),
        (Selector(namespace=""), "d"),
        (Selector(tags=("red",)), "ab"),
        (Selector(tags=("red", "round")), "a"),
        (Selector(tags=("%",)), "d"),
        (Selector(tenant="t", model="m", layer="answer"), "b"),
        (Selector(layer="kv"), "c"),
    ],
)
def test_scan_and_purge_pick_the_same(make, selector, picked):
    store = make()
    store.put_many([entry(key, **labels) for key, labels in LABELLED.items()])
    assert keys_in(store.scan(selector)) == list(picked)
    counts = store.purge(selector)
    assert (sum(counts.values()), counts.get("kv", 0)) == (len(picked), picked.count("c"))
    assert keys_in(store.get_many(list(LABELLED))) == [key for key in LABELLED if key not in picked]
    assert sum(held.entries for held in store.holdings().values()) == 4 - len(picked)


@pytest.mark.parametrize("selector", [Selector(key="parent"), Selector(tags=("late",))])
def test_children_go_with_their_parent_and_cannot_follow_it(make, selector):
    store = make()
    in_flight = entry("label", layer="semantic", parent="parent")
    store.put_many([entry("vector", layer="semantic", parent="parent"), entry("parent"), entry("other")])
    store.add_tags(["parent"], ["late"])
    assert store.purge(selector) == {"answer": 1, "semantic": 1}
    store.put(in_flight)
    settle(store)
    assert keys_in(store.get_many(["parent", "vector", "label", "other"])) == ["other"]


def test_work_begun_before_a_purge_cannot_store_after_it(make):
    store = make()
    late, unrelated = entry("late", tags=("t",)), entry("unrelated")
    store.purge(Selector(tags=("t",)))
    assert store.put_many([late, unrelated, entry("new", tags=("t",))]) == [False, True, True]
    assert everything(store) == ["new", "unrelated"]


def test_a_tag_given_before_a_purge_counts_even_if_written_after(make):
    store = make()
    store.put_many([entry("early"), entry("late")])
    settle(store)
    before = time.time()
    store.purge(Selector(tags=("t",)))
    store.add_tags(["early"], ["t"], before)
    store.add_tags(["late", "absent"], ["t", "u", "t"])
    settle(store)
    assert store.get("early") is None
    assert store.get("late").tags == ("t", "u")


def test_delete_refuses_no_later_put(make):
    store = make()
    first = entry("k")
    store.put(first)
    store.delete(["k", "absent"])
    assert store.get("k") is None
    assert store.put(first)
    assert everything(store) == ["k"]


def test_pinning_outlasts_the_ttl_until_it_is_undone(make):
    clock = Clock()
    store = make(clock=clock)
    store.put(entry("k", ttl=600))
    assert (store.set_pinned("k", True), store.set_pinned("absent", True)) == (True, False)
    clock.skipped = 601
    assert store.get("k").pinned
    assert store.set_pinned("k", False)
    assert store.get("k") is None


def test_a_lease_has_one_holder_until_it_is_released_or_lapses(make):
    store = make()
    assert [store.lease("job", holder, 600) for holder in "aba"] == [True, False, True]
    store.release("job", "b")
    assert not store.lease("job", "b", 600)
    store.release("job", "a")
    assert store.lease("job", "b", 0.02)
    wait_for(lambda: store.lease("job", "c", 600))


def test_the_feed_tells_what_happened_in_order(make):
    store = make()
    store.put(entry("before"))
    cursor, changes = store.changes(None)
    assert changes == []
    store.put(entry("k"))
    store.purge(Selector(key="k"))
    store.delete(["before"])
    cursor, (written, purged, *removed) = store.changes(cursor)
    assert written == Written("k", "answer")
    assert (type(purged), purged.selector) == (Purged, Selector(key="k"))
    assert [(type(gone), gone.key) for gone in removed] == [(Removed, "k"), (Removed, "before")]
    assert store.changes(cursor) == (cursor, [])


def test_counts_add_up(make):
    store = make()
    store.add_counts({"hits|layer=answer": 2, "money": 0.25})
    store.add_counts({"money": 0.5})
    assert store.counts() == {"hits|layer=answer": 2, "money": 0.75}


def test_a_scan_starts_with_the_newest(make):
    if make.kind in ("redis", "cluster"):
        pytest.skip("Redis keeps no order")
    store = make()
    store.put_many([entry(f"k{number}") for number in range(300)])
    assert [found.key for found in islice(store.scan(Selector()), 250)] == [
        f"k{n}" for n in range(299, 49, -1)
    ]


def test_threads_share_one_store(make):
    store = make()

    def work(name):
        for number in range(10):
            store.put(entry(f"{name}{number}", name.encode()))
            assert store.get(f"{name}{number}").value == name.encode()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))
    assert store.holdings()["answer"].entries == 40
