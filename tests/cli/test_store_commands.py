import base64
import json
import stat

import pytest

from rehit.core.entry import Layer
from rehit.stores.factory import open_store
from tests.stores.helpers import entry
from tests.support.gateway import Gateway, cache_status, is_hit, rehit, wait_for
from tests.support.provider import Provider, Scripted

EMBED = ("/v1/embeddings", {"model": "m", "input": "A"})


def as_json(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_commands_work_beside_a_running_gateway(start_gateway, provider, tmp_path):
    gateway = start_gateway("--upstream", provider.url)
    provider.answer = lambda _: "Hello"
    key = cache_status(gateway.ask("A \x1b[2J", {"rehit-tags": "doc"}))["key"]
    assert is_hit(gateway.ask("A \x1b[2J"))
    wait_for(lambda: as_json(rehit(tmp_path, "stats", "--store", "store", "--json"))["hits"] == 1)
    assert "50.0%" in rehit(tmp_path, "stats", "--store", "store").stdout
    shown = rehit(tmp_path, "inspect", key, "--store", "store").stdout
    assert "Hello" in shown and '["doc"]' in shown and "\x1b" not in shown

    refused = rehit(tmp_path, "purge", "--store", "store")
    assert (refused.returncode, "needs a filter" in refused.stderr) == (1, True)
    purged = rehit(
        tmp_path, "purge", "--store", "store", "--credential", "-", "--tag", "doc", "--json", stdin="sk-one\n"
    )
    assert as_json(purged) == {"purged": 1, "layers": {"answer": 1}}
    wait_for(lambda: not is_hit(gateway.ask("A \x1b[2J", {"cache-control": "no-store"})))
    assert "no entry" in rehit(tmp_path, "inspect", key, "--store", "store").stderr


def test_a_store_in_memory_is_reached_with_the_generated_token(start_gateway, provider, tmp_path):
    env = {"REHIT_ADMIN_TOKEN": None}
    gateway = start_gateway("--upstream", provider.url, "--store", "memory", env=env)
    gateway.ask("A")
    assert stat.S_IMODE(next(tmp_path.rglob("admin-token")).stat().st_mode) == 0o600
    assert (
        as_json(rehit(tmp_path, "purge", "--all", "--gateway", gateway.url, "--json", env=env))["purged"] == 1
    )
    assert "refused the admin token" in rehit(tmp_path, "stats", "--gateway", gateway.url).stderr


def test_a_mistyped_store_is_not_created(tmp_path):
    assert "no store at nowhere" in rehit(tmp_path, "purge", "--all", "--store", "nowhere").stderr
    assert "no store at ." in rehit(tmp_path, "purge", "--all", "--store", ".").stderr
    assert not list(tmp_path.iterdir())


def test_a_store_in_memory_is_reached_at_the_configured_host(start_gateway, provider, tmp_path):
    gateway = start_gateway("--upstream", provider.url, "--store", "memory")
    env = {"REHIT_STORE": "memory", "REHIT_HOST": "localhost", "REHIT_PORT": gateway.url.rpartition(":")[2]}
    assert "from http://localhost:" in rehit(tmp_path, "purge", "--all", env=env).stdout


def test_a_purge_sent_to_another_server_does_not_pass_for_done(provider, tmp_path):
    provider.script.append(Scripted({"ok": True}))
    arguments = ("purge", "--all", "--json", "--gateway", provider.url, "--store", "mistyped")
    result = rehit(tmp_path, *arguments, env={"REHIT_ADMIN_TOKEN": None})
    assert (result.returncode, "is not a rehit gateway" in result.stderr) == (1, True)
    assert not (tmp_path / "mistyped").exists()


@pytest.mark.parametrize("url", ["localhost:8484", "http://127.0.0.1:port", "http://[::1"])
def test_a_malformed_gateway_is_named(tmp_path, url):
    assert "--gateway must be a URL" in rehit(tmp_path, "stats", "--gateway", url).stderr


def test_stats_cuts_no_figure_short(tmp_path):
    layers = [Layer.ANSWER, Layer.EMBEDDING, Layer.TRANSCRIPTION, Layer.FUNCTION, Layer.RETRIEVAL, Layer.KV]
    with open_store(tmp_path / "store") as store:
        for layer in layers:
            store.put(entry(layer, layer=layer))
            store.counters.meter(layer).saved(1, tokens=123_456_789)
    shown = rehit(tmp_path, "stats", "--store", "store", env={"COLUMNS": "80"}).stdout
    assert shown.count("123,456,789") == len(layers)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """An export, the secret that it needs, and the upstream that its entries came from."""
    folder = tmp_path_factory.mktemp("exported")
    with Provider() as provider, Gateway(folder, "--upstream", provider.url) as gateway:
        gateway.ask("é", stream=True)
        gateway.post(*EMBED)
    assert as_json(rehit(folder, "export", "all.jsonl", "--store", "store", "--json")) == {"exported": 2}
    return folder / "all.jsonl", {"REHIT_SECRET": (folder / "store" / "secret").read_text()}, provider.url


@pytest.mark.parametrize("name", ["cache.sqlite", "secret"])
def test_an_export_does_not_overwrite_its_store(exported, name):
    folder = exported[0].parent
    result = rehit(folder, "export", f"store/../store/{name}", "--store", "store")
    assert (result.returncode, "the store's own files" in result.stderr) == (1, True)
    assert as_json(rehit(folder, "stats", "--store", "store", "--json"))["entries"] == 2


def test_an_export_saved_on_windows_hits_in_another_store(exported, start_gateway, tmp_path):
    path, secret, url = exported
    (tmp_path / "copy.jsonl").write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert "another secret" in rehit(tmp_path, "import", "copy.jsonl", "--store", "store").stderr
    assert (
        as_json(rehit(tmp_path, "import", "copy.jsonl", "--store", "store", "--json", env=secret))["imported"]
        == 2
    )
    gateway = start_gateway("--upstream", url, env=secret)
    assert is_hit(gateway.ask("é", stream=True)) and is_hit(gateway.post(*EMBED))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda lines: lines[:-1], "cut short"),
        (lambda lines: [lines[0], *lines[2:]], "last line says 2"),
        (lambda lines: lines[1:], "not a rehit export"),
        (lambda lines: [lines[0].replace('"version":1', '"version":2'), *lines[1:]], "version"),
        (lambda lines: [*lines[:2], '{"key": 7}', *lines[2:]], "line 3"),
    ],
)
def test_a_damaged_export_is_named_and_nothing_of_it_is_imported(exported, tmp_path, damage, named):
    path, secret, _ = exported
    (tmp_path / "bad.jsonl").write_text("\n".join(damage(path.read_text().splitlines())))
    assert named in rehit(tmp_path, "import", "bad.jsonl", "--store", "store", env=secret).stderr
    assert as_json(rehit(tmp_path, "import", path, "--store", "store", "--json", env=secret))["imported"] == 2


def test_the_export_of_an_encrypted_store_stays_encrypted(exported, tmp_path):
    path, secret, _ = exported
    env = {**secret, "REHIT_ENCRYPTION_KEY": base64.urlsafe_b64encode(bytes(range(32))).decode()}
    rehit(tmp_path, "import", path, "--store", "one", env=env)
    assert (
        as_json(rehit(tmp_path, "export", "sealed.jsonl.gz", "--store", "one", "--json", env=env))["exported"]
        == 2
    )
    assert "messages" not in rehit(tmp_path, "export", "-", "--store", "one", env=env).stdout
    assert (
        "REHIT_ENCRYPTION_KEY"
        in rehit(tmp_path, "import", "sealed.jsonl.gz", "--store", "two", env=secret).stderr
    )
    assert (
        as_json(rehit(tmp_path, "import", "sealed.jsonl.gz", "--store", "three", "--json", env=env))[
            "imported"
        ]
        == 2
    )
