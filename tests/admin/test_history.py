"""The history: by whom and by what, priced when read, bounded, and erased with its party."""

import math

import pytest

from rehit.admin.history import read_history
from rehit.admin.purging import purge
from rehit.admin.stats import read_stats
from rehit.core.counters import Event
from rehit.core.entry import Scope
from rehit.core.errors import InputError
from rehit.core.price_list import PriceList
from rehit.core.prices import Price, Usage
from rehit.pipeline.request.credentials import credential_tag, user_tag
from rehit.stores.memory import MemoryStore
from rehit.stores.options import StoreOptions
from rehit.stores.tiered.store import TieredStore
from tests.stores.conftest import *  # noqa: F403
from tests.stores.helpers import NEW_KEY, OLD_KEY, Clock, files_of

USAGE = Usage(input=1000, output=100)
DAY = 86_400


def count(store, kind=Event.HIT, model="m", usage=USAGE, began_at=math.inf, **scope):
    store.counters.record(kind, "answer", model, "", Scope(**scope), usage, began_at)


def column(store, by, figure="hits", since=None):
    return {row[by]: row[figure] for row in read_history(store, since, by)["rows"]}


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_processes_add_up_by_every_label(kind, place, opened):
    location = place(kind)
    for tenant, tags in (("a", ("x", "y")), ("b", ("x",)), ("b", ())):
        with opened(location) as store:
            count(store, tenant=tenant, namespace=f"n{tenant}", tags=tags)
    store = opened(location)
    count(store, Event.MISS, "other", None, tenant="a")
    assert column(store, "model", "hit_rate") == {"m": 1, "other": 0}
    assert column(store, "tenant", "tokens_saved") == {"a": 1100, "b": 2200}
    assert column(store, "namespace") == {"na": 1, "nb": 2, "": 0}
    assert column(store, "tag") == {"x": 2, "y": 1, "": 1}


def test_a_third_partys_store_keeps_the_history_too():
    class Shelf(MemoryStore):
        is_shared = True

    backing = Shelf()
    for _ in range(2):
        with TieredStore(backing, StoreOptions(), bytes(32)) as store:
            count(store)
    with TieredStore(backing, StoreOptions(), bytes(32)) as store:
        assert column(store, "model") == {"m": 2}
        assert (read_stats(store)["entries"], read_stats(store)["tokens_saved"]) == (0, 2200)


def test_since_picks_days_and_old_days_go_while_totals_stay(opened, tmp_path):
    clock = Clock()
    store = opened(tmp_path, clock=clock)
    for day in (0, 95, 100):
        clock.skipped = day * DAY
        count(store)
        store.flush()
    assert [len(column(store, "day", since=since)) for since in ("1h", "5d", "7d", "1000d")] == [1, 1, 2, 2]
    assert len([name for name in store.documents.names() if name.startswith("history")]) == 3
    assert read_stats(store)["tokens_saved"] == 3300
    for since, by in (("soon", "day"), ("1d", "colour")):
        with pytest.raises(InputError):
            read_history(store, since, by)


def test_list_prices_need_no_typing_and_an_override_applies_to_earlier_hits(opened):
    store = opened("memory")
    for model in ("gpt-4o-mini", "openai/gpt-4o-mini", "home-made"):
        count(store, model=model)
    listed = pytest.approx((1000 * 0.15 + 100 * 0.6) / 1e6)
    assert column(store, "model", "money_saved") == {
        "gpt-4o-mini": listed,
        "openai/gpt-4o-mini": listed,
        "home-made": None,
    }
    store.history.prices = {"home-*": Price(input=1), "gpt-4o-mini": Price(input=2)}
    assert column(store, "model", "money_saved")["home-made"] == pytest.approx(0.001)
    assert read_stats(store)["money_saved"] == pytest.approx(0.003 + listed.expected)


def test_a_reader_without_prices_uses_those_of_the_process_that_counted(opened, tmp_path):
    with opened(tmp_path) as gateway:
        gateway.history.prices = {"m": Price(input=1)}
        count(gateway)
    assert read_stats(opened(tmp_path))["money_saved"] == pytest.approx(0.001)


@pytest.mark.parametrize("prompt_tokens", [5000, 300_000])
@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "gemini-2.5-pro", "gpt-5"])
def test_list_prices_agree_with_their_source_for_cached_and_long_prompts(model, prompt_tokens):
    import genai_prices

    usage = Usage(input=prompt_tokens - 3000, cache_read=2000, cache_write=1000, output=70)
    theirs = genai_prices.Usage(
        input_tokens=prompt_tokens, cache_read_tokens=2000, cache_write_tokens=1000, output_tokens=70
    )
    expected = float(genai_prices.calc_price(theirs, model).total_price)
    assert PriceList({}).cost(model, "", usage) == pytest.approx(expected)


def test_savings_are_net_of_what_the_cache_itself_spends(opened):
    store = opened("memory")
    store.history.prices = {"m": Price(input=1000)}
    for kind in (Event.SPENT, Event.HIT, Event.HIT, Event.HIT, Event.OVERHEAD):
        count(store, kind)
    for figures in (read_stats(store), *read_history(store)["rows"]):
        assert [figures[f"money_{name}"] for name in ("saved", "spent", "overhead")] == [2, 2, 1]
        assert figures["tokens_saved"] == 2200


def test_endless_labels_take_bounded_room_and_lose_no_count(opened, tmp_path):
    store = opened(tmp_path)
    for number in range(6000):
        count(
            store,
            model=f"m{number % 2000}",
            tenant=f"t{number}",
            namespace=f"n{number}",
            tags=(f"g{number}",),
        )
        if number % 2000 == 0:
            store.flush()
    store.flush()
    assert sum(map(len, store.documents.read(store.documents.names()))) < 200_000
    assert sum(row.hits for table in store.history.days(2).values() for row in table.values()) == 6000


@pytest.mark.parametrize("party", ["tenant", "namespace", "credential", "user", "all"])
def test_an_erasure_takes_the_partys_labels_and_leaves_the_totals(party, opened, tmp_path):
    store, other = opened(tmp_path), opened(tmp_path)
    tags = ("leaver-tag", credential_tag(store.secret, "leaver"), user_tag(store.secret, "leaver"))
    leaver, began_at = {"tenant": "leaver", "namespace": "leaver", "tags": tags}, store.clock()
    count(store, **leaver)
    count(store, tenant="stayer")
    store.flush()
    assert b"leaver" in files_of(tmp_path)
    count(store, **leaver)
    purge(store, **({"all": True} if party == "all" else {party: "leaver"}))
    other.flush()
    count(other, Event.MISS, began_at=began_at, **leaver)  # it was under way
    other.flush()
    assert b"leaver" not in files_of(tmp_path)
    assert column(store, "tenant", "requests") == (
        {"(other)": 4} if party == "all" else {"(other)": 3, "stayer": 1}
    )


def test_a_purge_by_tag_takes_that_label_alone_and_one_by_model_takes_none(opened):
    store = opened("memory")
    count(store, tenant="a", tags=("x", "y"))
    purge(store, model="m")
    purge(store, tag="x")
    assert (column(store, "tag"), column(store, "tenant")) == ({"y": 1}, {"a": 1})


def test_a_request_that_may_store_nothing_leaves_no_label(opened):
    store = opened("memory")
    count(store, tenant="a", tags=("x",), may_store=False)
    assert column(store, "tenant") == column(store, "tag") == {"(other)": 1}


def test_the_history_is_encrypted_and_follows_a_change_of_key(opened, tmp_path):
    with opened(tmp_path, encryption_key=OLD_KEY) as store:
        count(store, namespace="confidential")
    assert b"confidential" not in files_of(tmp_path)
    with opened(tmp_path, encryption_key=f"{NEW_KEY},{OLD_KEY}") as store:
        store.backing.rekey()
    assert column(opened(tmp_path, encryption_key=NEW_KEY), "namespace") == {"confidential": 1}


@pytest.mark.parametrize(
    "model",
    ["text-embedding-3-small", "amazon.nova-pro-v1:0", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"],
)
def test_openais_embedders_and_bedrocks_models_have_list_prices(model):
    assert PriceList({}).price(model).input > 0
