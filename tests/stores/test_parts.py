"""Long requests share their parts on disk."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rehit.core.entry import Selector
from rehit.stores.sqlite.parts import split
from tests.stores.helpers import NEW_KEY, OLD_KEY, entry, files_of
from tests.stores.test_sqlite import run_sql


def turns(count, seed=0):
    """An agent's requests: each repeats the messages so far, and ends with the same tools."""
    chance = random.Random(seed)
    tools = [{"name": f"tool{n}", "description": chance.randbytes(200).hex()} for n in range(40)]
    messages = []
    for _ in range(count):
        messages += [{"role": role, "content": chance.randbytes(625).hex()} for role in ("user", "assistant")]
        yield json.dumps({"messages": messages, "model": "m", "tools": tools}).encode()


@given(st.lists(st.sampled_from([b"},", b"x" * 70, b"y" * 5000, b"{"])).map(b"".join))
@settings(derandomize=True, max_examples=50, deadline=None)
def test_the_parts_add_up_to_the_request(request_bytes):
    assert b"".join(split(request_bytes)) == request_bytes


def test_an_agents_200_turns_take_at_most_15_times_their_text(opened, tmp_path):
    store, requests = opened(tmp_path), list(turns(200))
    for number, request in enumerate(requests):
        store.backing.put(entry(f"k{number}", bytes(1500), request=request))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 15 * 500_000
    assert [found.request for found in store.scan(Selector())] == requests[::-1]
    assert store.holdings()["answer"].bytes == sum(len(request) + 1700 for request in requests)


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"encryption_key": OLD_KEY}])
def test_a_part_stays_as_long_as_an_entry_needs_it(opened, tmp_path, options):
    store, requests = opened(tmp_path, **options).backing, list(turns(10))
    store.put_many([entry(f"k{n}", request=request) for n, request in enumerate(requests)] * 2)
    store.add_tags(["k9"], ["late"])
    store.delete([f"k{n}" for n in range(9)])
    assert store.get("k9").request == requests[9]
    assert (requests[0][50:100] in files_of(tmp_path)) == (not options)
    store.purge(Selector(tenant="anonymous"))
    assert run_sql(tmp_path, "SELECT count(*) FROM parts UNION SELECT count(*) FROM part_uses") == [(0,)]
    assert requests[0][50:100] not in files_of(tmp_path)


def test_parts_follow_a_change_of_key(opened, tmp_path):
    (request,) = turns(1)
    with opened(tmp_path, encryption_key=OLD_KEY) as store:
        store.put(entry("k", request=request))
    with opened(tmp_path, encryption_key=f"{NEW_KEY},{OLD_KEY}") as store:
        assert store.backing.rekey() == 1
    assert opened(tmp_path, encryption_key=NEW_KEY).get("k").request == request


def test_an_entry_that_lacks_a_part_is_a_miss(opened, tmp_path):
    store = opened(tmp_path).backing
    store.put(entry("k", request=next(turns(1))))
    run_sql(tmp_path, "DELETE FROM parts WHERE id = 1")
    assert store.get("k") is None
