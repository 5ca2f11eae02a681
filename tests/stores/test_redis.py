"""Redis as it is really run: shared, secured, full, and failing."""

import subprocess
import time

import pytest

from rehit.core.entry import Selector
from rehit.core.errors import ConfigError, StoreError
from rehit.stores.base import Lost
from rehit.stores.redis import session
from rehit.stores.redis.address import parse_address
from tests.stores.helpers import entry, keys_in, sized
from tests.stores.servers import Cluster, Server, free_port, wait_for

KEYS = [f"k{number}" for number in range(100)]


def stored(store, *entries):
    def is_stored():
        store.put_many(entries)
        store.flush()
        return store.problem is None and len(list(store.scan(Selector()))) >= len(entries)

    wait_for(is_stored)


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("redis://:hush@", "looks like"),
        ("redis://:hush@host:port", "looks like"),
        ("redis://:hush@a,b", "redis\\+cluster"),
        ("redis+cluster://:hush@host/1", "only 0"),
        ("redis://:hush@host?colour=red", "'colour' is not an option"),
        ("redis://:hush@host?prefix=a*", "prefix"),
        ("redis://:hush@host?timeout=soon", "duration"),
        ("redis://:hush@host?ssl_cert_reqs=none", "needs TLS"),
        ("rediss://:hush@host?ssl_ca_certs=absent.pem", "not a file"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        parse_address(url)
    assert "hush" not in str(caught.value)


def test_a_url_is_read():
    address = parse_address("rediss+cluster://me:p%40ss/w@a,[::1]:7000/?timeout=2s&prefix=app:cache")
    assert (address.seeds, address.prefix, address.timeout_seconds) == (
        [("a", 6379), ("::1", 7000)],
        "app:cache",
        2,
    )
    assert address.connection == {"db": 0, "username": "me", "password": "p@ss/w"}


def test_a_secret_is_required_and_must_match(opened, place):
    location = place("redis")
    with pytest.raises(ConfigError, match="needs REHIT_SECRET"):
        opened(location, secret=None)
    opened(location)
    with pytest.raises(ConfigError, match="another secret"):
        opened(location, secret="another")


def test_the_wrong_scheme_for_the_server_is_named(opened, redis_server, redis_cluster):
    with pytest.raises(ConfigError, match="not a cluster"):
        opened(redis_server.url.replace("redis", "redis+cluster") + "?timeout=10s")
    with pytest.raises(ConfigError, match="use redis\\+cluster"):
        opened(redis_cluster.nodes[2].url + "?timeout=10s")


def test_tls_and_passwords(opened, redis_program, tmp_path):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    ]
    with Server(tmp_path / "redis", *tls, password="p@ss") as server:
        url = f"rediss://:p%40ss@127.0.0.1:{port}/2?timeout=10s"
        with opened(f"{url}&ssl_ca_certs={certificate}") as store:
            stored(store, entry("k"))
        assert server.client.info("keyspace").keys() == {"db2"}
        with opened(url) as untrusting:
            assert "certificate verify failed" in untrusting.problem
        for login in (":hush@", ""):
            with pytest.raises(ConfigError, match="check the user and password") as caught:
                opened(f"redis://{login}127.0.0.1:{server.port}?timeout=10s")
            assert "hush" not in str(caught.value)


def test_a_purge_spares_other_namespaces_prefixes_and_foreign_keys_and_leaves_no_name(opened, own_redis):
    own_redis.client.mset({"foreign": 1, "rehit:foreign": 2, "rehit:{foreign}:e:k": 3})
    store, neighbour = (opened(f"{own_redis.url}?timeout=10s&prefix={name}") for name in ("rehit", "rehit:2"))
    stored(store, entry("a", namespace="leaver"), entry("b", namespace="leave"))
    stored(neighbour, entry("a", namespace="other"))
    assert store.purge(Selector(namespace="leaver")) == {"answer": 1}
    assert b"leaver" not in own_redis.dump()
    assert store.purge(Selector()) == {"answer": 1}
    assert neighbour.backing.get("a")
    assert all(own_redis.client.mget("foreign", "rehit:foreign", "rehit:{foreign}:e:k"))
    left = {name.split(b":")[2] for name in own_redis.client.keys("rehit:{[0-9]*")}
    assert left <= {b"marks", b"feed", b"purges", b"counts", b"documents"}


def test_entries_spread_over_a_cluster_and_a_purge_reaches_every_node(opened, place, redis_cluster):
    location = place("cluster")
    store = opened(location)
    stored(store, *(entry(key, tags=("t",)) for key in KEYS))
    pattern = f"{parse_address(location).prefix}:*:e:*"
    assert all(len(node.client.keys(pattern)) > 15 for node in redis_cluster.nodes)
    assert all(store.backing.get_many(KEYS))
    assert store.purge(Selector(tags=("t",))) == {"answer": 100}
    assert not any(node.client.keys(pattern) for node in redis_cluster.nodes)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_an_outage_is_waited_for_once_and_hits_resume(opened, own_redis, fault):
    store = opened(own_redis.url)
    stored(store, entry("k"))
    getattr(own_redis, fault)()
    wait_for(lambda: store.get("k") is None and store.problem)
    began = time.monotonic()
    for key in KEYS:
        assert store.get(key) is None
        assert store.lease(key, "me", 1)
        store.put(entry(key))
    assert time.monotonic() - began < 12  # waiting for each would take 50 s
    with pytest.raises(StoreError):
        store.purge(Selector(key="k"))
    own_redis.start() if fault == "kill" else own_redis.thaw()
    wait_for(lambda: store.problem is None and all(store.get_many(KEYS)))


def test_a_store_opened_before_its_server_joins_it_later(opened, own_redis):
    own_redis.kill()
    store = opened(own_redis.url)
    assert f":{own_redis.port}" in store.problem
    own_redis.start()
    stored(store, entry("k"))


def test_a_flush_empties_memory_tiers_and_indexes_and_the_store_refills(opened, own_redis):
    store = opened(own_redis.url)
    stored(store, entry("k"))
    heard = []
    store.subscribe(heard.append)
    own_redis.client.flushall()
    wait_for(lambda: Lost() in heard)
    assert store.get("k") is None
    stored(store, entry("k"))
    with pytest.raises(ConfigError, match="another secret"):
        opened(f"{own_redis.url}?timeout=10s", secret="another")


def test_a_process_that_was_cut_off_hears_of_the_purge_it_missed(opened, own_redis):
    admin = own_redis.client.execute_command
    admin("ACL", "SETUSER", "far", "on", ">word", "~*", "+@all")
    near, far = opened(f"{own_redis.url}?timeout=10s"), opened(own_redis.url.replace("//", "//far:word@"))
    stored(far, entry("purged"), entry("kept"))
    admin("ACL", "SETUSER", "far", "off")
    admin("CLIENT", "KILL", "USER", "far")
    near.purge(Selector(key="purged"))
    wait_for(lambda: far.problem and far.get("purged") is None)
    admin("ACL", "SETUSER", "far", "on")
    wait_for(lambda: far.get("kept"))
    assert far.get("purged") is None


def test_a_restart_from_an_older_snapshot_does_not_undo_a_purge(opened, own_redis):
    store = opened(f"{own_redis.url}?timeout=10s")
    stored(store, entry("purged", b"hush", tenant="leaver"), entry("kept"))
    own_redis.client.save()
    store.purge(Selector(tenant="leaver"))
    own_redis.kill()
    own_redis.start()
    wait_for(lambda: store.flush() or (store.problem is None and store.get("kept")))
    newcomer = opened(f"{own_redis.url}?timeout=10s")
    assert (store.get("purged"), newcomer.get("purged")) == (None, None)
    wait_for(lambda: b"hush" not in own_redis.dump())


def test_a_host_whose_clock_runs_ahead_cannot_undo_a_purge(opened, place, monkeypatch):
    class Ahead:
        @staticmethod
        def time():
            return time.time() + 30

    location = place("redis")
    with monkeypatch.context() as patch:
        patch.setattr(session, "time", Ahead)
        ahead = opened(location, clock=Ahead.time)
        ahead.close()  # so that nothing measures its clock again
    in_flight = entry("k", clock=Ahead.time)
    opened(location).purge(Selector(key="k"))
    assert not ahead.backing.put(in_flight)
    assert ahead.backing.put(entry("k", clock=Ahead.time))


def test_a_full_server_refuses_puts_but_serves_and_purges(opened, own_redis):
    store = opened(f"{own_redis.url}?timeout=10s")
    stored(store, sized("large", 2_000_000), entry("small"))
    own_redis.client.config_set("maxmemory", own_redis.client.info()["used_memory"] - 1_000_000)
    wait_for(lambda: store.put(entry("refused")) and "maxmemory" in (store.problem or ""))
    assert store.backing.get("small")
    assert store.purge(Selector(key="large")) == {"answer": 1}


def test_a_purge_picks_a_tag_that_a_full_server_could_not_take(opened, own_redis):
    store = opened(f"{own_redis.url}?timeout=10s")
    stored(store, sized("large", 2_000_000), entry("purged"), entry("kept"))
    own_redis.client.config_set("maxmemory", own_redis.client.info()["used_memory"] - 1_000_000)
    store.put(entry("refused"))
    store.add_tags(["kept"], ["other"])
    store.add_tags(["purged"], ["t"])
    store.purge(Selector(tags=("t",)))
    assert keys_in(store.get_many(["purged", "kept"])) == ["kept"]


def test_a_refused_child_leaves_no_link(opened, own_redis):
    store = opened(f"{own_redis.url}?timeout=10s").backing
    late = entry("child", parent="parent", tags=("t",))
    store.put(entry("parent"))
    store.purge(Selector(tags=("t",)))
    assert not store.put(late)
    assert own_redis.client.keys("*:c:*") == []


def test_a_put_during_a_measurement_counts_toward_the_limit(opened, place, monkeypatch):
    store = opened(place("redis"), max_bytes=10_000)
    store.close()  # so that nothing else measures
    backing, unlink = store.backing, store.backing._shards.unlink
    backing.holdings()

    def overtaken(rows):
        monkeypatch.undo()
        backing.put_many(list(map(sized, KEYS[:8])))
        return unlink(rows)

    monkeypatch.setattr(backing._shards, "unlink", overtaken)
    backing.holdings()
    backing.put_many(list(map(sized, KEYS[8:16])))
    assert backing.holdings()["answer"].bytes <= 10_000


def test_a_purge_is_complete_when_the_server_has_evicted_the_bookkeeping(opened, own_redis):
    store = opened(f"{own_redis.url}?timeout=10s")
    stored(store, *(entry(key, tenant="t") for key in KEYS))
    own_redis.client.delete(*own_redis.client.keys("*:sizes"), *own_redis.client.keys("*:lru:*"))
    assert store.purge(Selector(tenant="t", layer="answer")) == {"answer": 100}
    assert store.holdings() == {}


def test_a_reader_with_a_smaller_limit_evicts_nothing(opened, place, monkeypatch):
    monkeypatch.setattr("rehit.stores.redis.store._MAINTENANCE_SECONDS", 0)
    location = place("redis")
    stored(opened(location), *map(sized, KEYS))
    reader = opened(location, max_bytes=5000)
    reader.backing.maintain()
    assert reader.holdings()["answer"].entries == 100


def test_a_serverless_function_has_written_before_it_returns(opened, place, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "handler")
    store = opened(place("redis"))
    for key in KEYS[:5]:
        store.put(entry(key))
        assert store.backing.get(key)


def test_a_replica_takes_over_with_the_entries_and_the_purges(opened, redis_program, tmp_path):
    with Cluster(tmp_path, with_replicas=True) as cluster, opened(cluster.url) as store:
        stored(store, *(entry(key, tags=(key[-1],)) for key in KEYS))
        with opened(f"{cluster.url}?timeout=10s") as purger:
            purger.purge(Selector(tags=("0",)))
        wait_for(lambda: cluster.nodes[3].client.dbsize() == cluster.nodes[0].client.dbsize())
        cluster.nodes[0].kill()
        wait_for(lambda: store.problem)
        wait_for(lambda: store.problem is None, 60)
        wait_for(lambda: keys_in(store.get_many(KEYS)) == sorted(key for key in KEYS if key[-1] != "0"))


@pytest.mark.parametrize(("policy", "is_warned"), [("gdsf", True), ("lru", False), ("auto", False)])
def test_a_policy_that_redis_does_not_follow_draws_a_warning(opened, place, caplog, policy, is_warned):
    opened(place("redis"), eviction=policy)
    assert ("always evicts by LRU" in caplog.text) == is_warned


def test_an_idle_process_sends_almost_nothing_and_still_hears_of_changes(own_redis, opened):
    idle, other = opened(own_redis.url), opened(own_redis.url)
    heard = []
    idle.subscribe(heard.append)
    other.put(entry("k"))
    other.close()
    wait_for(lambda: heard)
    idle._mirror.wanted_at = float("-inf")
    before, began = own_redis.client.info("stats")["total_commands_processed"], time.monotonic()
    time.sleep(1)
    sent = own_redis.client.info("stats")["total_commands_processed"] - before
    assert sent <= 8 + time.monotonic() - began
    opened(own_redis.url).purge(Selector(key="k"))
    wait_for(lambda: len(heard) > 1)
    assert idle.get("k") is None


def test_a_server_below_the_floor_is_refused_by_name(redis_server, opened, monkeypatch):
    monkeypatch.setattr("rehit.stores.redis.session._OLDEST_REDIS", (99, 0))
    version = redis_server.client.info("server")["redis_version"]
    with pytest.raises(ConfigError, match=f"is on Redis {version}. rehit needs Redis 6.2"):
        opened(redis_server.url)
