"""KV pages and semantic entries between processes, on an encrypted Redis."""

import subprocess
import sys

import pytest

from rehit.core.entry import Selector
from tests.stores.helpers import OLD_KEY, SECRET
from tests.support.gateway import Gateway, cache_status, text_of, wait_for

ENVIRONMENT = {"REHIT_SECRET": SECRET, "REHIT_ENCRYPTION_KEY": OLD_KEY}
QUESTION, PARAPHRASE = "How do I reset my password?", "How can I reset my password?"


@pytest.fixture(autouse=True)
def keys_in_environment(no_outside_settings, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def test_one_engines_prefix_warms_another_until_it_is_erased(place, opened, tmp_path):
    from rehit.engine import Engine
    from tests.engine.models import save_model

    url, model, prompt = place("cluster"), save_model(tmp_path), "A long shared document. " * 6
    script = (
        "import sys; from rehit.engine import Engine\n"
        "with Engine(sys.argv[1], store=sys.argv[2], threads=1, pool_size='8MB') as engine:\n"
        "    print(engine.generate(sys.argv[3], 4, tenant='leaver').token_ids)"
    )
    cold = subprocess.check_output([sys.executable, "-c", script, model, url, prompt], text=True)
    store = opened(url)
    assert {page.cipher for page in store.scan(Selector(layer="kv"))} == {store.codec.keyring.ids[0]}
    with Engine(model, store=store, threads=1, pool_size="8MB") as engine:
        assert engine.generate(prompt, 4, tenant="other").cached_tokens == 0
        warm = engine.generate(prompt, 4, tenant="leaver")
        assert warm.cached_tokens >= 128
        assert str(warm.token_ids) == cold.strip()
        assert store.purge(Selector(tenant="leaver"))["kv"] >= 4
        assert engine.generate(prompt, 4, tenant="leaver").cached_tokens == 0


def test_a_paraphrase_hits_on_another_gateway_until_a_purge_or_a_flush(own_redis, provider, tmp_path):
    flags = ("--upstream", provider.url, "--store", f"{own_redis.url}?timeout=10s", "--semantic")
    flags += ("--similarity", "0.8", "--audit-rate", "0")

    def start():
        return Gateway(tmp_path, *flags, env=ENVIRONMENT)

    def served(gateway, key="sk-one"):
        reply = gateway.ask(PARAPHRASE, {"cache-control": "only-if-cached"}, key)
        return text_of(reply) if reply.is_success and cache_status(reply)["detail"] == "semantic" else None

    with start() as first, start() as second:
        assert served(second) is None
        stored = first.ask(QUESTION)
        assert wait_for(lambda: served(second)) == text_of(stored)
        assert served(second, "sk-other") is None
        assert b"password" not in own_redis.dump()

        report = first.admin("api/purge", {"key": cache_status(stored)["key"]}).json()
        assert (report["purged"], report["layers"]["semantic"] > 0) == (1, True)
        assert served(first) is None
        wait_for(lambda: served(second) is None)

        first.ask(QUESTION)
        wait_for(lambda: served(second))
        own_redis.client.flushall()
        wait_for(lambda: served(first) is None and served(second) is None)
        again = first.ask(QUESTION)
        assert wait_for(lambda: served(second)) == text_of(again)
