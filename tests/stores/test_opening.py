import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.core.errors import ConfigError
from rehit.stores.options import StoreOptions
from rehit.stores.shares import excess_by_layer
from tests.stores.helpers import entry


@pytest.mark.parametrize(
    ("location", "options", "complaint"),
    [
        ("s3://bucket", {}, "not a kind of store"),
        ("", {}, "must be a folder"),
        (__file__, {}, "is a file"),
        ("memory", {"eviction": "fifo"}, "eviction must be"),
        ("memory", {"max_bytes": 0}, "size limit"),
        ("memory", {"tenant_quotas": {"t": -1}}, "quota of the tenant 't'"),
        ("memory", {"layer_shares": {"answers": 1}}, "not a layer"),
    ],
)
def test_a_wrong_setting_is_named(opened, location, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        opened(location, **options)


def test_options_do_not_print_secrets():
    assert "hush" not in repr(StoreOptions(secret="hush", encryption_key="hush"))


def test_a_package_adds_a_store_by_entry_point(opened, tmp_path, monkeypatch):
    (tmp_path / "shelf.py").write_text(
        "from rehit.stores.memory import MemoryStore\n"
        "def open_shelf(url, options, secret, codec):\n"
        "    store = MemoryStore(options)\n"
        "    store.url = url\n"
        "    return store\n"
    )
    (metadata := tmp_path / "shelf-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: shelf\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[rehit.stores]\nshelf = shelf:open_shelf\nbroken = shelf:absent\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    store = opened("shelf://top")
    store.put(entry("k"))
    store.flush()
    assert (store.backing.url, store.backing.get("k").value) == ("shelf://top", b"value")
    with pytest.raises(ConfigError, match="could not be loaded"):
        opened("broken://top")


@given(
    st.dictionaries(st.sampled_from(["answer", "kv", "tensor"]), st.integers(0, 10**9)), st.integers(0, 10**9)
)
def test_shares_free_just_enough_and_spare_a_layer_within_its_own(held, room):
    share_of = StoreOptions().share_of
    excess = excess_by_layer(held, room, share_of)
    needed = max(sum(held.values()) - room, 0)
    assert needed <= sum(excess.values()) <= needed + len(held)
    for layer, amount in excess.items():
        assert held[layer] - amount >= room * share_of(layer) / sum(map(share_of, held)) - 1
