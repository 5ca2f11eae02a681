import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.core.entry import Layer, Selector
from rehit.core.errors import ConfigError
from rehit.stores.encryption import Keyring
from rehit.stores.records import RecordCodec
from tests.stores.helpers import NEW_KEY, OLD_KEY, Clock, entry, files_of, keys_in
from tests.support.gateway import rehit

CODECS = [
    RecordCodec(key and Keyring(key), compress) for key in (None, OLD_KEY) for compress in (False, True)
]
LAYERS = [value for name, value in vars(Layer).items() if name.isupper() and isinstance(value, str)]


@given(st.sampled_from(CODECS), st.binary(), st.integers(1, 50), st.integers(0), st.integers(1, 255))
def test_a_record_comes_back_and_any_changed_byte_is_noticed(codec, value, repeats, position, flip):
    head, body, _ = codec.encode(entry("k", value * repeats, request=b"question"))
    assert codec.decode("k", head, body).value == value * repeats
    assert codec.decode("other", head, body) is None
    altered = bytearray(head + body)
    altered[position % len(altered)] ^= flip
    assert codec.decode("k", bytes(altered[: len(head)]), bytes(altered[len(head) :])) is None


def test_a_plain_record_is_not_trusted_beside_a_key():
    for forger in CODECS[:2]:
        assert CODECS[2].decode("k", *forger.encode(entry("k", b"forged" * 100))[:2]) is None


def test_compressed_entries_count_for_less_and_read_without_the_setting(opened, tmp_path):
    with opened(tmp_path, compress=True) as store:
        store.put_many([entry("text", b"la " * 10_000), entry("page", bytes(30_000), layer="kv")])
    store = opened(tmp_path)
    assert store.get("text").value == b"la " * 10_000
    assert store.holdings()["answer"].bytes < 1000 < 30_000 < store.holdings()["kv"].bytes


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_nothing_of_any_layer_rests_in_the_clear(opened, place, request, kind):
    with opened(place(kind), encryption_key=OLD_KEY) as store:
        for layer in LAYERS:
            store.put(
                entry(f"named-{layer}", b"hush value", layer=layer, request=b"hush", meta={"x": "hush"})
            )
        store.flush()
        at_rest = files_of(store.folder) if store.folder else request.getfixturevalue("redis_server").dump()
    assert b"named-kv" in at_rest
    assert b"hush" not in at_rest


@pytest.mark.parametrize("kind", ["sqlite", "redis", "cluster"])
def test_a_wrong_key_destroys_nothing_and_keys_rotate(opened, place, kind):
    location = place(kind)
    with opened(location, encryption_key=OLD_KEY) as store:
        store.put(entry("old", pinned=True))
    for key, complaint in ((NEW_KEY, "wrong key"), (None, "is encrypted")):
        with pytest.raises(ConfigError, match=complaint):
            opened(location, encryption_key=key)
    with opened(location, encryption_key=f"{NEW_KEY}, {OLD_KEY}") as store:
        store.put(entry("new"))
        assert store.get("old")
    with opened(location, encryption_key=NEW_KEY) as store:
        assert keys_in(store.get_many(["old", "new"])) == ["new"]
    with opened(location, encryption_key=f"{NEW_KEY},{OLD_KEY}") as store:
        assert store.backing.rekey() == 1
    assert keys_in(opened(location, encryption_key=NEW_KEY).scan(Selector())) == ["new", "old"]
    with pytest.raises(ConfigError, match="wrong key"):
        opened(location, encryption_key=OLD_KEY)


def test_the_rekey_command_encrypts_a_plain_store(opened, tmp_path):
    folder = tmp_path / "store"
    with opened(folder) as store:
        store.put_many([entry(f"k{number}", b"hush") for number in range(300)])
    done = rehit(tmp_path, "rekey", "--store", folder, "--json", env={"REHIT_ENCRYPTION_KEY": NEW_KEY})
    assert json.loads(done.stdout) == {"encrypted": 300}
    assert done.stderr.count("Encryption is now on") == 1
    assert b"hush" not in files_of(folder)
    assert opened(folder, encryption_key=NEW_KEY).get("k7").value == b"hush"


@pytest.mark.parametrize("key", ["hunter2", OLD_KEY[:-4], f"{OLD_KEY},", "é" * 43])
def test_a_malformed_key_is_named_and_not_repeated(opened, tmp_path, key):
    with pytest.raises(ConfigError, match="32 bytes") as caught:
        opened(tmp_path, encryption_key=key)
    assert key not in str(caught.value)


def test_rekeying_leaves_no_expired_entry_in_the_clear(opened, tmp_path, monkeypatch):
    monkeypatch.setattr("rehit.stores.sqlite.store._MAINTENANCE_SECONDS", 600)
    with opened(tmp_path) as store:
        store.put(entry("expired", b"hush", ttl=60))
    clock = Clock()
    clock.skipped = 61
    assert opened(tmp_path, encryption_key=NEW_KEY, clock=clock).backing.rekey() == 0
    assert b"hush" not in files_of(tmp_path)


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_change_of_key_does_not_vouch_for_a_plain_record(opened, place, kind):
    location = place(kind)
    keyless = opened(location).backing
    opened(location, encryption_key=OLD_KEY).backing.put(entry("sealed"))
    keyless.put(entry("plain"))
    store = opened(location, encryption_key=f"{NEW_KEY},{OLD_KEY}").backing
    assert store.rekey() == 1
    assert keys_in(store.get_many(["sealed", "plain"])) == ["sealed"]
    assert store.holdings()["answer"].entries == 1


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_rekeying_without_the_old_key_does_not_pass_for_done(opened, place, caplog, kind):
    location = place(kind)
    opened(location, encryption_key=OLD_KEY).backing.put_many([entry("one"), entry("two")])
    both = opened(location, encryption_key=f"{NEW_KEY},{OLD_KEY}").backing
    with pytest.raises(ConfigError, match="a key that was not given"):
        opened(location, encryption_key=NEW_KEY).backing.rekey()
    assert caplog.text.count("REHIT_ENCRYPTION_KEY lacks") == 1
    assert both.rekey() == 2
    assert opened(location, encryption_key=NEW_KEY).backing.rekey() == 0
