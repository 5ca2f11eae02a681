import random

import pytest

from rehit.core.errors import ConfigError
from rehit.core.eviction.prefix import PrefixPolicy
from rehit.core.eviction.registry import make_policy, policy_names
from rehit.core.eviction.reuse import ReuseModel
from rehit.core.eviction.sampled import SampledPolicy
from tests.core.eviction.workloads import asked_twice, saved, spread_cost, zipf


def test_lru_and_lfu_disagree_as_they_should():
    victims = {}
    for name in ("lru", "lfu"):
        policy = make_policy(name, 2)
        policy.add("frequent")
        policy.touch("frequent")
        policy.add("recent")
        victims[name] = policy.evict()
    assert victims == {"lru": "frequent", "lfu": "recent"}


def test_s3fifo_keeps_its_working_set_through_a_scan():
    hot = list(range(50))
    stream = [*hot, *hot, *range(1000, 3000), *hot]
    assert saved("s3fifo", stream, capacity=100) == 100
    assert saved("lru", stream, capacity=100) == 50


@pytest.mark.parametrize("name", ["gdsf", "learned", "auto"])
def test_cost_aware_policies_weigh_cost_against_size(name):
    policy = make_policy(name, 10_000)
    for key, size, cost in (
        ("dear", 100, 1.0),
        ("cheap", 100, 0.001),
        ("bulky", 5000, 1.0),
        ("unpriced", 100, 0),
    ):
        policy.add(key, size, cost)
    assert [policy.evict(), policy.evict()] == ["cheap", "bulky"]


def test_auto_saves_more_money_than_lru():
    keys = zipf(8000, 4000)
    assert saved("auto", keys, spread_cost, 200) > 1.5 * saved("lru", keys, spread_cost, 200)


def test_learned_finds_out_that_a_hit_can_be_bad_news():
    keys = asked_twice(12_000, 300)
    hits = {name: saved(name, keys, capacity=200) for name in ("learned", "lru", "gdsf")}
    assert hits["learned"] > 1.3 * hits["lru"] > 1.3 * hits["gdsf"]


def test_auto_leaves_a_policy_that_falls_behind(monkeypatch):
    monkeypatch.setattr(ReuseModel, "worth", lambda self, group, idle, prior: 1 / (idle * prior**4))
    keys, auto = zipf(8000, 2000), make_policy("auto", 100)
    assert saved(auto, keys) > 1.5 * saved("learned", keys, capacity=100)
    assert auto.leader in ("lfu", "s3fifo")


def test_the_reuse_model_counts_keys_that_have_not_returned():
    model = ReuseModel()
    for _ in range(200):
        model.end_spell(1, 100, reused=True)
        model.end_spell(2, 100, reused=True)
    model.refit([(2, 1000.0)] * 1800, {}, fade=1)
    assert model.worth(1, 50, 1) > 3 * model.worth(2, 50, 1)
    assert model.worth(2, 50, 1) > 3 * model.worth(2, 900, 1)


def _conversations(count, seed=1):
    """Most people ask once. Those who stay for a second turn mostly stay for a third."""
    rng, turns = random.Random(seed), []
    for person in range(count):
        chain, time = [0], float(person)
        while len(chain) == 1 or rng.random() < (0.15 if len(chain) == 5 else 0.8):
            chain = chain + [person * 1000 + len(chain) + page for page in range(4)]
            turns.append((time, chain))
            time += rng.uniform(60, 140)
    return [chain for _, chain in sorted(turns)]


def test_auto_keeps_the_conversations_that_go_on():
    def hits(name):
        pool, total = PrefixPolicy(name, 1200), 0
        for chain in _conversations(1500):
            total += sum(page in pool for page in chain[1:])
            pool.use(chain)
            while len(pool) > 1200:
                pool.evict()
        return total

    assert hits("auto") > 1.3 * hits("lru")


def test_a_sampled_store_gains_from_auto_too():
    def money(name):
        policy, rows, total = SampledPolicy(name, 200), {}, 0
        for now, key in enumerate(zipf(6000, 3000)):
            cost = spread_cost(key)
            if key in rows:
                total += cost
                policy.used(key, 1, cost, now)
            hits = rows[key][3] + 1 if key in rows else policy.added(key, 1, cost, now)
            rows[key] = key, 1, cost, hits, now
            if len(rows) > 200:
                for victim in policy.victims(list(rows.values()), 10, now):
                    del rows[victim]
        return total

    assert money("auto") > 1.4 * money("lru")


PLUGIN = """
from rehit.core.eviction.base import Policy

class Newest(Policy):
    def __init__(self, capacity):
        super().__init__(capacity)
        self.keys = {}
    def add(self, key, size=1, cost=0.0, kind=0): self.keys[key] = None
    def touch(self, key): pass
    def remove(self, key): self.keys.pop(key, None)
    def evict(self): return self.keys.popitem()[0]
    def __len__(self): return len(self.keys)
"""


def test_a_package_adds_a_policy_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "newest_policy.py").write_text(PLUGIN)
    info = tmp_path / "newest_policy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: newest-policy\nVersion: 1\n")
    points = "newest = newest_policy:Newest\nbroken = newest_policy:Absent\nother = builtins:dict"
    (info / "entry_points.txt").write_text(f"[rehit.eviction]\n{points}\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert "newest" in policy_names()
    assert saved("newest", [1, 2, 3, 1], capacity=2) == 1
    rows = [("old", 1, 0.0, 0, 0.0), ("new", 1, 0.0, 0, 5.0)]
    assert SampledPolicy("newest", 2).victims(rows, 1, now=6.0) == ["new"]
    with pytest.raises(ConfigError, match="could not be loaded"):
        make_policy("broken", 1)
    with pytest.raises(ConfigError, match="must be a subclass"):
        make_policy("other", 1)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ConfigError, match="one of lru, lfu, s3fifo, gdsf, learned, auto, not 'fifo'"):
        make_policy("fifo", 1)
