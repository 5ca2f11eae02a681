import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.provider import Scripted, chat_reply

PRICES = "[prices]\n'm*' = { input = 500, output = 1000, cache_read = 50 }\n"


def test_a_miss_and_two_hits(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, config=PRICES)
    for stream in (False, True, False):
        gateway.ask("A", stream=stream)
    gateway.client.get("/v1/models")
    stats = gateway.stats()
    counts = {
        name: stats[name] for name in ("requests", "hits", "misses", "bypassed", "entries", "tokens_saved")
    }
    assert counts == {"requests": 4, "hits": 2, "misses": 1, "bypassed": 1, "entries": 1, "tokens_saved": 30}
    assert (stats["money_spent"], stats["money_saved"]) == pytest.approx((0.01, 0.02))
    assert (stats["misses_by_reason"], stats["bypassed_by_reason"]) == ({"absent": 1}, {"route": 1})
    assert all(0 < times["p50"] <= times["p95"] for times in stats["latency_ms"].values())

    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(gateway.admin("metrics").text)
        for sample in family.samples
    }
    assert samples["rehit_hits_total", "answer", "exact"] == 2
    assert samples["rehit_misses_total", "answer", "absent"] == 1
    assert samples["rehit_money_saved_total", "answer"] == pytest.approx(0.02)
    assert samples["rehit_latency_seconds_bucket", "answer", "+Inf", "hit"] == 2
    assert samples["rehit_entries", "answer"] == 1


def test_an_unknown_price_is_not_zero(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, config=PRICES)
    for _ in range(2):
        gateway.ask("A", model="unpriced")
    stats = gateway.stats()
    assert (stats["money_spent"], stats["money_saved"]) == (None, None)
    assert (stats["unpriced_calls"], stats["unpriced_tokens_saved"]) == (1, 15)


OPENAI_USAGE = {"prompt_tokens": 100, "completion_tokens": 0, "prompt_tokens_details": {"cached_tokens": 80}}
ANTHROPIC_REPLY = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "text", "text": "Yes"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 20, "cache_read_input_tokens": 80, "output_tokens": 0},
}


@pytest.mark.parametrize(
    ("path", "reply"),
    [("/v1/chat/completions", chat_reply("Yes", usage=OPENAI_USAGE)), ("/v1/messages", ANTHROPIC_REPLY)],
)
def test_the_providers_own_cache_is_priced_alike_in_both_dialects(gateway, upstream, path, reply):
    gateway.ask("so that some money is known")
    before = gateway.stats()
    upstream.script.append(Scripted(reply))
    gateway.post(path, {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "A"}]})
    after = gateway.stats()
    assert after["money_spent"] - before["money_spent"] == pytest.approx((20 * 500 + 80 * 50) / 1e6)
    assert after["provider_cache"]["tokens_read"] - before["provider_cache"]["tokens_read"] == 80
