"""Damage, locks, full disks, secrets and erasure in the embedded store."""

import os
import pickle
import random
import shutil
import sqlite3
import stat
import time
from contextlib import closing

import pytest

from rehit.core.entry import Selector
from rehit.core.errors import ConfigError, StoreError
from tests.stores.helpers import Clock, entry, files_of, keys_in, sized
from tests.stores.servers import wait_for


def run_sql(folder, sql, *parameters):
    with closing(sqlite3.connect(folder / "cache.sqlite", timeout=30)) as connection, connection:
        return connection.execute(sql, parameters).fetchall()


def filled(opened, folder, count=200):
    with opened(folder) as store:
        store.put_many([sized(f"k{number}") for number in range(count)])


def works(store):
    key = f"probe{time.time()}"
    store.put(entry(key))
    store.flush()
    return store.problem is None and store.backing.get(key) is not None


def test_entries_secret_and_counts_outlive_the_process(opened, tmp_path):
    folder = tmp_path / "a folder?#é"
    with opened(folder) as first:
        first.put(entry("k"))
        first.counters.add("hits", 2)
    second = opened(str(folder))
    second.counters.add("hits")
    assert (second.get("k").value, second.secret, second.counts()["hits"]) == (b"value", first.secret, 3)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_another_secret_is_an_error_that_changes_nothing(opened, tmp_path, monkeypatch):
    with opened(tmp_path, secret="one") as store:
        store.put(entry("k"))
    for other in ("two", None):
        with pytest.raises(ConfigError, match="another secret"):
            opened(tmp_path, secret=other)
    assert not (tmp_path / "secret").exists()
    monkeypatch.setenv("REHIT_SECRET", "one")
    assert opened(tmp_path).get("k")


def test_the_secret_file_can_move_into_the_environment(opened, tmp_path):
    filled(opened, tmp_path, 1)
    assert opened(tmp_path, secret=(tmp_path / "secret").read_text()).get("k0")


def test_a_newer_format_is_left_alone(opened, tmp_path):
    filled(opened, tmp_path, 1)
    run_sql(tmp_path, "UPDATE marks SET value = '99' WHERE name = 'format'")
    with opened(tmp_path) as store:
        store.put(entry("new"))
        assert "format 99" in store.problem
        assert store.get("k0") is None
    assert run_sql(tmp_path, "SELECT key FROM entries") == [("k0",)]


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "change",
    [
        "body = ?1",
        "head = ?1, body = ?1",
        "head = x'63' || substr(head, 2) WHERE ?1 NOT NULL",
        "head = NULL, body = 7 WHERE ?1 NOT NULL",
        "head = (SELECT head FROM entries WHERE key = 'k1') WHERE key = 'k0' AND ?1 NOT NULL",
    ],
)
def test_an_altered_record_is_a_miss_and_nothing_is_unpickled(opened, tmp_path, change):
    filled(opened, tmp_path, 2)
    run_sql(tmp_path, f"UPDATE entries SET {change}", pickle.dumps(Planted(tmp_path / "planted")))
    store = opened(tmp_path, memory_bytes=0)
    assert store.get("k0") is None
    assert "k0" not in keys_in(store.scan(Selector()))
    assert not (tmp_path / "planted").exists()
    store.put(entry("k0"))
    store.flush()
    assert store.get("k0").value == b"value"


RUINS = {
    "truncated": lambda data: data[: len(data) // 3],
    "garbage": lambda data: b"not a database" * 1000,
    "scrambled": lambda data: data[:4096] + random.Random(0).randbytes(len(data) - 4096),
}


@pytest.mark.parametrize("ruin", RUINS)
@pytest.mark.parametrize("is_running", [False, True])
def test_a_ruined_file_is_moved_aside_and_the_store_goes_on(opened, tmp_path, caplog, ruin, is_running):
    filled(opened, tmp_path)
    stores = [opened(tmp_path), opened(tmp_path)] if is_running else []
    path = tmp_path / "cache.sqlite"
    path.write_bytes(RUINS[ruin](path.read_bytes()))
    stores = stores or [opened(tmp_path)]
    stores[0].get_many([f"k{number}" for number in range(200)])
    wait_for(lambda: all(map(works, stores)))
    stores[0].put(entry("shared"))
    wait_for(lambda: stores[-1].get("shared"))
    assert [path for path in tmp_path.glob("cache.sqlite.damaged-*") if path.stat().st_size > 4096]
    assert "damaged" in caplog.text


def test_a_ruined_lease_file_is_replaced(opened, tmp_path):
    (tmp_path / "leases.sqlite").write_bytes(b"not a database" * 1000)
    store = opened(tmp_path)
    wait_for(lambda: store.lease("job", "a", 60) and not store.lease("job", "b", 60))


def test_deleting_the_folder_empties_a_running_store(opened, tmp_path):
    folder = tmp_path / "store"
    store = opened(folder)
    store.put(entry("k"))
    store.flush()
    shutil.rmtree(folder)
    wait_for(lambda: store.peek("k") is None)
    store.backing.maintain()
    assert not folder.exists()
    wait_for(lambda: store.get("k") is None and works(store))
    assert opened(folder).secret == store.secret


def test_a_folder_that_cannot_be_made_degrades_until_it_can(opened, tmp_path, caplog):
    (tmp_path / "blocker").touch()  # permissions would not stop root
    store = opened(tmp_path / "blocker" / "store")
    store.put(entry("k"))
    assert store.lease("job", "a", 1)
    assert "cannot be opened" in store.problem
    assert caplog.text.count("cache.sqlite cannot be opened") == 1
    with pytest.raises(StoreError):
        store.purge(Selector(key="other"))
    (tmp_path / "blocker").unlink()
    wait_for(lambda: works(store))
    assert opened(tmp_path / "blocker" / "store").get("k")


def test_a_locked_store_still_reads_and_writes_later(opened, tmp_path):
    filled(opened, tmp_path, 1)
    with closing(sqlite3.connect(tmp_path / "cache.sqlite", isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        store = opened(tmp_path)
        store.put(entry("new"))
        wait_for(lambda: "locked" in (store.problem or ""))
        assert keys_in(store.get_many(["k0", "new"])) == ["k0", "new"]
    wait_for(lambda: store.problem is None and store.backing.get("new"))


def test_the_files_stay_near_the_limit_and_shrink(opened, tmp_path):
    clock = Clock()
    with opened(tmp_path, max_bytes=100_000, clock=clock) as store:
        for number in range(1000):
            store.put(sized(f"k{number}", ttl=86_400, namespace=f"user{number}"))
        assert store.holdings()["answer"].bytes <= 100_000
    assert (tmp_path / "cache.sqlite").stat().st_size < 500_000
    assert run_sql(tmp_path, "SELECT count(*) FROM scopes")[0][0] <= 100

    store = opened(tmp_path, clock=clock)
    store.put(sized("large", 5_000_000, ttl=60))
    store.flush()
    clock.skipped = 100_000
    wait_for(lambda: run_sql(tmp_path, "PRAGMA page_count")[0][0] < 200)


@pytest.mark.parametrize(("eviction", "survivor"), [("lru", "recent"), ("lfu", "frequent"), ("gdsf", "dear")])
def test_the_chosen_policy_decides_after_a_restart(opened, tmp_path, eviction, survivor):
    options = {"max_bytes": 3500, "eviction": eviction}
    with opened(tmp_path, **options) as store:
        store.backing.put_many([sized("dear", cost=100), sized("frequent", cost=1), sized("recent", cost=1)])
        for key in ["frequent"] * 5 + ["recent"]:
            store.backing.get(key)
    store = opened(tmp_path, **options)
    store.backing.put(sized("new", 2000))
    assert keys_in(store.scan(Selector())) == sorted(["new", survivor])


def test_a_store_too_large_to_see_whole_still_keeps_what_is_used(opened, tmp_path):
    store = opened(tmp_path, max_bytes=600_000, eviction="lru").backing
    hot = [f"hot{number}" for number in range(100)]
    store.put_many([sized(key, 300) for key in hot])
    for batch in range(50):
        store.get_many(hot)
        store.put_many([sized(f"k{batch}.{number}", 300) for number in range(100)])
    assert all(store.get_many(hot))
    assert 590_000 <= store.holdings()["answer"].bytes <= 600_000
    assert not any(store.get_many([f"k0.{number}" for number in range(100)]))


@pytest.mark.parametrize(
    "selector",
    [Selector(tenant="leaver"), Selector(namespace="leaver"), Selector(tags=("rehit:credential:leaver",))],
)
def test_erasure_leaves_no_trace_in_any_file(opened, tmp_path, selector):
    store, bystander = opened(tmp_path), opened(tmp_path)
    chance = random.Random(1)
    for _ in range(25):  # replacing entries moves rows between pages, which strews copies of them
        for name in chance.choices(["leaver", "stayer"], k=60):
            labels = {"tenant": name, "namespace": name, "tags": (f"rehit:credential:{name}",)}
            store.put(entry(f"k{chance.randrange(700)}", name.encode() * chance.randrange(2, 900), **labels))
        store.flush()
    assert b"leaver" in files_of(tmp_path)
    assert store.purge(selector)["answer"] > 100
    assert b"leaver" not in files_of(tmp_path)
    assert {found.tenant for found in bystander.scan(Selector())} == {"stayer"}
