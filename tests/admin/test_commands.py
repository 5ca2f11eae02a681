"""The history and the purges, through a running gateway and the commands."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rehit.core.entry import Selector
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from tests.releases.contents import ENV
from tests.stores.helpers import files_of
from tests.support.gateway import is_hit, rehit, wait_for

MODEL = "gpt-4o-mini"
CALL = (10 * 0.15 + 5 * 0.6) / 1e6  # the mock's usage at the model's list price
CONFIG = "[[groups]]\nname = 'support'\nmembers = ['env:BO_KEY']\n"


def test_a_gateway_shows_its_savings_and_forgets_an_end_user(start_gateway, provider, tmp_path):
    keys = {"ANN_KEY": "sk-one", "BO_KEY": "sk-two"}
    flags = (
        "--upstream",
        provider.url,
        "--ttl",
        "never",
        "--client-keys",
        "env:ANN_KEY",
        "--client-keys",
        "env:BO_KEY",
    )
    gateway = start_gateway(*flags, config=CONFIG, env=keys)
    for _ in range(3):
        gateway.ask("A", {"rehit-tags": "leaver-docs"}, model=MODEL, user="leaver")
    gateway.ask("B", {"rehit-ttl": "never"}, key="sk-two", model=MODEL)
    gateway.post("/v1/files/file-123/content", {})

    def rows(by):
        return gateway.admin(f"api/history?since=7d&by={by}").json()["rows"]

    wait_for(lambda: sum(row["requests"] for row in rows("day")) == 5)
    assert {row["name"]: row["hits"] for row in rows("tenant")} == {"ANN_KEY": 2, "support": 0}
    stats = gateway.stats()
    assert (stats["hit_rate"], stats["cacheable_hit_rate"]) == (0.4, 0.5)
    assert stats["bypassed_by_route"] == {"/v1/files/*/content": 1}
    assert f'rehit_model_hits_total{{layer="answer",model="{MODEL}"}} 2.0' in gateway.admin("metrics").text
    assert gateway.admin("api/history?by=colour").status_code == 400

    store = gateway.folder / "store"
    shown = rehit(tmp_path, "stats", "--store", store, "--since", "7d", "--by", "model", "--json")
    first = json.loads(shown.stdout)["rows"][0]
    assert (first["model"], first["hits"], first["misses"], first["tokens_saved"]) == (MODEL, 2, 2, 30)
    assert (first["money_saved"], first["money_spent"]) == pytest.approx((2 * CALL, 2 * CALL))
    assert "leaver-docs" in rehit(tmp_path, "stats", "--gateway", gateway.url, "--by", "tag").stdout

    assert "Purged 1 " in rehit(tmp_path, "purge", "--store", store, "--user", "leaver").stdout
    assert b"leaver" not in files_of(store)
    assert is_hit(gateway.ask("B", key="sk-two", model=MODEL))


def test_a_refresh_is_taken_off_the_savings(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url)
    gateway.ask("A", {"rehit-ttl": "1ms"}, model=MODEL)
    stale = {"cache-control": "stale-while-revalidate=600"}
    wait_for(lambda: gateway.ask("A", stale, model=MODEL) and gateway.stats()["background_calls"])
    wait_for(lambda: gateway.stats()["tokens_overhead"])
    stats = gateway.stats()
    assert stats["money_saved"] == pytest.approx((stats["hits"] - 1) * CALL)
    assert stats["money_spent"] == pytest.approx(2 * CALL)


def test_a_store_of_the_first_format_is_migrated_whole_and_can_be_erased(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "releases/0.1.0/store", tmp_path / "store")
    with closing(sqlite3.connect(folder / "cache.sqlite")) as connection:
        keys = [key for (key,) in connection.execute("SELECT key FROM entries")]
    with open_store(folder, StoreOptions(secret=ENV["REHIT_SECRET"], clock=lambda: 0)) as store:
        assert keys and all(store.get_many(keys))
        assert store.backing._database.read("SELECT value FROM marks WHERE name = 'format'") == [("2",)]
        assert sum(store.purge(Selector(tenant="nobody")).values()) == 0
        assert all(store.backing.get_many(keys))
        assert store.backing._database.read("PRAGMA integrity_check") == [("ok",)]
