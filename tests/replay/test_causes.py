import json
import random

import pytest

from benchmarks.planted_causes import PATH, PLANTED, USAGE, planted_log, serve, settings_in
from rehit.replay.causes.live import live_causes
from tests.support.gateway import chat_request

HOUR = 3600


@pytest.fixture
def causes(run, write, tmp_path):
    def causes(rows, config=""):
        (tmp_path / "rehit.toml").write_text(config)
        result = run("replay", write("log.jsonl", *rows), "--no-semantic", "--eviction", "lru", "--json")
        assert result.status == 0, result.err
        return result.json["causes"]

    return causes


def kinds(found):
    return [cause["kind"] for cause in found["causes"]]


def row(question, at=0, system="", headers=None, **fields):
    body = chat_request(question, **fields)
    body["messages"][:0] = [{"role": "system", "content": system}] * bool(system)
    headers = {"authorization": "Bearer sk-one", **(headers or {})}
    return {"time": 1_780_000_000 + at, "path": PATH, "headers": headers, "body": body, "usage": USAGE}


def test_five_planted_causes_rank_in_order_and_their_fixes_do_as_predicted(causes):
    rows = planted_log(800)
    found = causes(rows)
    hit_rate, live = serve(rows, "", live_causes)
    assert kinds(found) == [cause.kind for cause in live.causes] == PLANTED
    assert found["hit_rate"] == live.hit_rate == pytest.approx(hit_rate)
    assert found["causes"][-1]["title"] == "API keys that rotate"
    assert all(cause["money"] > 0 for cause in found["causes"])

    first = found["causes"][0]
    assert serve(rows, first["fix"])[0] == pytest.approx(first["hit_rate_after"], abs=0.01)
    fixed, after = serve(rows, found["fixes"], live_causes)
    assert fixed > hit_rate + 0.5
    assert found["hit_rate_if_fixed"] == pytest.approx(fixed, abs=0.01)
    assert live.hit_rate_if_fixed == pytest.approx(fixed, abs=0.01)
    assert settings_in(live.fixes) == settings_in(found["fixes"])
    assert after.causes == causes(rows, found["fixes"])["causes"] == []


def test_causes_that_hide_one_another_are_all_named(causes):
    rows = [
        row(
            "Hi",
            at,
            f"Now: 10:{at:02}\nRequest id: r{at}x",
            {"x-job": str(at)},
            user=str(at),
            trace_id=str(at),
        )
        for at in range(10)
    ]
    found, (_, live) = causes(rows), serve(rows, "", live_causes)
    assert set(kinds(found)) == {cause.kind for cause in live.causes}
    assert sorted(kinds(found)) == ["end-user", "field", "header", "id", "timestamp"]
    assert [cause["hit_rate_after"] for cause in found["causes"]] == [0, 0, 0, 0, 0.9]
    assert serve(rows, found["fixes"])[0] == 0.9


def test_what_the_answer_is_about_is_never_offered_for_ignoring(causes):
    rows = [row("Is it late?", at, f"The order is due 2026-03-0{at + 1}.") for at in range(5)]
    rows += [row("My plan?", at, f"Customer id: c{at}") for at in range(5)]
    rows += [row(f"What happened on 2026-03-0{at + 1}?", at) for at in range(5)]
    assert causes(rows)["causes"] == []


@pytest.mark.parametrize("keep_stale", ["0", "1d"])
def test_too_short_a_ttl(causes, keep_stale):
    rows, config = [row(f"Q{at % 3}", at * HOUR) for at in range(30)], f'keep_stale = "{keep_stale}"\n'
    found, (hit_rate, live) = (
        causes(rows, config + 'ttl = "1h"'),
        serve(rows, config + 'ttl = "1h"', live_causes),
    )
    assert (kinds(found), found["hit_rate"], hit_rate) == (["ttl"], 0, 0)
    assert serve(rows, found["fixes"])[0] == found["hit_rate_if_fixed"] == 0.9
    assert [(cause.kind, cause.misses) for cause in live.causes] == [("ttl", 27)]


def test_too_small_a_store(causes):
    chance, config = random.Random(1), 'max_size = "1MB"\neviction = "lru"'
    rows = [row(f"{chance.randrange(100)} " + "word " * 6000, at) for at in range(400)]
    found, (hit_rate, live) = causes(rows, config), serve(rows, config, live_causes)
    assert kinds(found) == [cause.kind for cause in live.causes] == ["size"]
    assert found["hit_rate"] == pytest.approx(hit_rate, abs=0.03)
    assert serve(rows, found["fixes"])[0] == serve(rows, live.fixes)[0] == found["hit_rate_if_fixed"]
    assert live.hit_rate_if_fixed == pytest.approx(found["hit_rate_if_fixed"])


@pytest.mark.parametrize(("flag", "kind"), [('ttl = "1m"', "ttl"), ('max_size = "1MB"', "size")])
def test_a_limit_that_only_the_gateway_was_given_is_found(flag, kind):
    rows = [row(f"{at % 50} " + "word " * 6000, at * 10) for at in range(100)]
    _, live = serve(rows, flag, lambda store, _: live_causes(store, settings_in("")))
    assert [cause.kind for cause in live.causes] == [kind]
    assert serve(rows, live.fixes)[0] == pytest.approx(live.hit_rate_if_fixed) == 0.5


def test_a_prefix_that_the_provider_could_cache(causes):
    def asked(at, gap):
        body = chat_request(f"Q{at}", model="claude-sonnet-4-5", max_tokens=9, system="A manual. " * 800)
        return {"time": 1_780_000_000 + at * gap, "path": "/v1/messages", "body": body}

    rows = [asked(at, 10) for at in range(10)]
    (cause,) = causes(rows)["causes"]
    assert (cause["kind"], cause["misses"], cause["hit_rate_after"]) == ("prefix", 9, 0)
    assert cause["money"] == pytest.approx((9 * 0.9 - 0.25) * 2000 * 3e-6, rel=0.05)
    assert causes(rows, cause["fix"])["causes"] == []
    assert causes([asked(at, HOUR) for at in range(10)])["causes"] == []


def test_causes_that_no_setting_fixes_predict_no_hits(causes):
    image = [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]
    rows = [row(image)] * 3 + [row("Hi") | {"path": "/v1/custom"}] * 4
    found = causes(rows)
    assert [(each["kind"], each["misses"], each["fix"]) for each in found["causes"]] == [
        ("route", 3, ""),
        ("remote-content", 2, ""),
    ]
    assert found["hit_rate_if_fixed"] == 0


def test_the_report_puts_a_timestamp_before_any_policy(run, write):
    rows = [row(f"Q{at % 7}", at, f"Now: 10:{at:02}") for at in range(50)]
    out = run("replay", write("log.jsonl", *rows), "--no-semantic").out
    assert "1. A timestamp in the system prompt: 43 requests" in out
    assert "eviction =" not in out


def test_a_gateway_its_store_and_its_log_agree(run, start_gateway, provider, tmp_path):
    store, log = tmp_path / "store", tmp_path / "traffic.jsonl"
    with start_gateway("--upstream", provider.url, "--store", store, "--record", log) as gateway:
        assert gateway.admin("api/causes").json()["causes"] == []
        for number in range(5):
            gateway.ask("A", {"x-job": str(number)})
        for _ in range(3):
            gateway.ask("B", temperature=1)
        gateway.post("/v1/files", {})
        served = gateway.admin("api/causes").json()
    expected = [("header", 4), ("sampled", 2), ("route", 1)]
    assert [(cause["kind"], cause["misses"]) for cause in served["causes"]] == expected
    assert run("explain", "--store", store, "--json").json == served
    assert "header = 'x-job'" in run("explain", "--store", store).out
    assert run("replay", log, "--no-semantic", "--json").json["causes"]["fixes"] == served["fixes"]

    (tmp_path / "rehit.toml").write_text(served["fixes"])
    assert kinds(json.loads(run("explain", "--store", store, "--json").out)) == ["route"]
