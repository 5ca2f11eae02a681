"""What every policy keeps to, in each of the three ways that policies are used."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.core.eviction.prefix import PrefixPolicy
from rehit.core.eviction.registry import make_policy, policy_names
from rehit.core.eviction.sampled import SampledPolicy
from tests.core.eviction.workloads import saved, zipf

pytestmark = pytest.mark.parametrize("name", policy_names())

keys = st.integers(0, 12)
steps = st.one_of(
    st.tuples(st.just("add"), keys, st.sampled_from([0, 1, 7, 10**9]), st.sampled_from([0, 1e-9, 3.0, 1e9])),
    st.tuples(st.sampled_from(["touch", "remove", "evict"]), keys),
)


@given(st.lists(steps, max_size=80), st.sampled_from([1, 20, 10**12]))
def test_evicts_each_held_key_once_and_no_other(name, script, capacity):
    policy, held = make_policy(name, capacity), set()
    for step, key, *rest in script:
        if step == "evict":
            if held:
                held.remove(policy.evict())
            continue
        getattr(policy, step)(key, *rest)
        held = held | {key} if step == "add" else held - {key} if step == "remove" else held
        assert len(policy) == len(held)
    assert sorted(policy.evict() for _ in held) == sorted(held)
    assert len(policy) == 0


def test_the_oldest_of_equals_goes_first(name):
    policy = make_policy(name, 50)
    for key in range(50):
        policy.add(key)
    assert [policy.evict() for _ in range(10)] == list(range(10))


def test_a_key_in_steady_use_is_never_evicted(name):
    stream = [key for cold in range(1500) for key in ("hot", cold)]
    assert saved(name, stream, capacity=20) == 1499


def test_lets_go_of_what_was_once_popular(name):
    first = zipf(3000, 100)
    later = [key + 1000 for key in zipf(8000, 300, seed=2)]
    policy = make_policy(name, 100)
    saved(policy, first + later)
    assert sum(policy.evict() < 1000 for _ in range(100)) < 30


def test_a_sample_gives_up_its_idle_unused_rows_first(name):
    policy = SampledPolicy(name, 10_000)
    rows = [(f"k{number}", 100, 0.0, 0 if number < 50 else 3, float(number)) for number in range(100)]
    assert policy.victims(rows[::-1], 250, now=100.0) == ["k0", "k1", "k2"]
    assert len(policy.victims(rows, 10**9, now=100.0)) == 10
    assert policy.victims(rows[:1], 1, now=-5.0) == ["k0"]  # the clock has stepped back
    assert policy.victims([], 1, now=0.0) == []


def test_hits_may_be_reported_after_later_writes(name):
    policy = SampledPolicy(name, 10)
    for number in range(700):
        policy.added(f"k{number}", 1, 0.0, now=number + 0.001)
        policy.used(f"k{number // 2}", 1, 0.0, now=number - number % 3)
    assert policy.victims([("old", 1, 0.0, 0, 0.0), ("new", 1, 0.0, 0, 700.0)], 1, now=700.0) == ["old"]


def test_an_evicted_row_returns_with_its_hits(name):
    policy = SampledPolicy(name, 10_000)
    assert policy.added("a", 100, 0.0, now=0.0) == 0
    policy.victims([("a", 100, 0.0, 4, 0.0)], 1, now=1.0)
    assert policy.added("a", 100, 0.0, now=2.0) == 5


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=30), st.integers(1, 12))
def test_chains_lose_only_idle_leaves(name, prompts, capacity):
    busy, held = set(), set()
    pool = PrefixPolicy(name, capacity, busy.__contains__)
    for prompt in prompts:
        chain = [tuple(prompt[: end + 1]) for end in range(len(prompt))]
        pool.use(chain)
        held.update(chain)
        busy.update(chain[:2])
        while len(pool) > capacity and (page := pool.evict()) is not None:
            held.remove(page)
            assert page not in busy
            assert not any(other[:-1] == page for other in held)
        assert len(pool) <= max(capacity, len(busy))
        busy.clear()
    assert {pool.evict() for _ in held} == held
    assert pool.evict() is None


def test_removing_a_page_frees_its_parent(name):
    pool = PrefixPolicy(name, 10)
    pool.use(["a", "b", "c"])
    pool.remove("c")
    pool.remove("unknown")
    assert [pool.evict(), pool.evict(), pool.evict()] == ["b", "a", None]
