from datetime import datetime, timedelta

import pytest

from rehit.core.errors import ConfigError
from rehit.replay.warm.options import Window
from tests.support.gateway import Gateway, chat_request, is_hit, text_of
from tests.support.provider import Provider, Scripted, chat_reply


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with (
        Provider() as provider,
        Gateway(tmp_path_factory.mktemp("warm"), "--upstream", provider.url) as gateway,
    ):
        yield provider, gateway


@pytest.fixture
def provider(service):
    service[0].reset()
    return service[0]


@pytest.fixture
def gateway(service, provider):
    service[1].purge(all=True)
    return service[1]


@pytest.fixture
def warm(run, gateway, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-one")
    return lambda *arguments: run(
        "warm", *arguments, "--gateway", gateway.url, "--key-env", "MY_KEY", "--json"
    )


def questions(*texts):
    return [{"question": text} for text in texts]


def test_warmed_questions_hit_for_that_tenant_only(warm, write, gateway, provider):
    name = write("q.jsonl", *questions("A", "B", "A"))
    assert warm(name, "--model", "m", "--dry-run").json["planned"] == 2 and not provider.calls
    assert warm(name, "--model", "m").json["fetched"] == 2
    assert warm(name, "--model", "m").json["already_cached"] == len(provider.calls) == 2
    assert is_hit(gateway.ask("A")) and not is_hit(gateway.ask("A", key="sk-two"))


@pytest.mark.parametrize(
    ("limit", "amount"), [("--max-requests", 2), ("--max-tokens", 30), ("--max-money", 0.02)]
)
def test_a_limit_is_spent_on_the_most_frequent(warm, write, provider, tmp_path, limit, amount):
    (tmp_path / "rehit.toml").write_text("[prices]\nm = {input = 1000}")
    result = warm(write("q.jsonl", *questions(*"ABCDCDC")), "--model", "m", "--concurrency", 1, limit, amount)
    assert [call.json["messages"][0]["content"] for call in provider.calls] == ["C", "D"]
    assert (result.status, result.json["stopped_by"], result.json["money"]) == (0, limit, 0.02)


def test_the_request_limit_holds_under_concurrency(warm, write, provider):
    warm(write("q.jsonl", *questions(*"ABCDEFGH")), "--model", "m", "--max-requests", 3, "--concurrency", 8)
    assert len(provider.calls) == 3


def test_follow_ups_are_learned_from_a_log(warm, write, gateway):
    own = [["Lost my card", "How long for a new one?"]] * 2 + [["Lost my card", "Said once"]]
    write("log.jsonl", *({"turns": turns} for turns in [*own, *([first, "Tell me more"] for first in "XYZ")]))
    result = warm(
        write("q.jsonl", chat_request("lost my card")), "--follow-ups", "log.jsonl", "--num-follow-ups", 5
    )
    assert (result.json["fetched"], result.json["follow_ups"]) == (3, 2)
    history = [{"role": "user", "content": "lost my card"}]
    history.append({"role": "assistant", "content": text_of(gateway.ask("lost my card"))})
    for text, hits in (("How long for a new one?", True), ("Tell me more", True), ("Said once", False)):
        assert is_hit(gateway.ask("", messages=[*history, {"role": "user", "content": text}])) == hits


def test_waits_out_a_rate_limit_and_stops_on_steady_errors(warm, write, provider):
    provider.script.append(Scripted({"error": {}}, 429, headers={"retry-after": "0"}))
    assert warm(write("q.jsonl", chat_request("A"))).json["fetched"] == 1
    provider.revoked.add("sk-one")
    result = warm(write("q.jsonl", *map(chat_request, "BCDEFGHIJ")), "--concurrency", 1)
    assert (result.status, result.json["failed"], result.json["stopped_by"]) == (1, 5, "errors")
    assert "status 401" in result.err


def test_a_files_own_credentials_are_not_sent(warm, write, provider):
    row = {
        "url": "/v1/messages?key=sk-file",
        "headers": {"Authorization": "sk-file"},
        "body": chat_request("A"),
    }
    assert warm(write("q.jsonl", row)).json["fetched"] == 1
    (call,) = provider.calls
    assert (call.path, call.headers["x-api-key"], call.headers.get("authorization")) == (
        "/v1/messages",
        "sk-one",
        None,
    )


@pytest.mark.parametrize(
    ("rows", "arguments", "complaint"),
    [
        (questions("A"), [], "line 1: the request names no model"),
        ([chat_request("A"), {"x": 1}], [], "line 2"),
        ([chat_request("A", tenant=name) for name in "ab"], [], "several tenants"),
        ([chat_request("A")], ["--tenant", "z"], "no request of the tenant z"),
        ([chat_request("A")], ["--max-money", 1], "needs a price for 'm'"),
        ([chat_request("A")], ["--max-money", 1, "--dry-run"], "needs a price for 'm'"),
        ([{"hash_ids": [1]}], [], "holds no requests to send"),
    ],
)
def test_nothing_is_sent_from_a_file_that_will_not_do(warm, write, provider, rows, arguments, complaint):
    assert complaint in warm(write("q.jsonl", *rows), *arguments).err
    assert not provider.calls


def test_a_key_that_no_header_can_carry_is_named(warm, write, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-one\nsk-two")
    assert "no header can carry" in warm(write("q.jsonl", chat_request("A"))).err


def test_says_so_when_the_address_is_not_a_gateway(run, write, provider):
    assert (
        "not a rehit gateway"
        in run("warm", write("q.jsonl", chat_request("A")), "--gateway", provider.url).err
    )


def test_waits_for_its_hours_and_stops_when_they_end(warm, write, provider, monkeypatch):
    closed = iter([0, 0.01, 0])
    monkeypatch.setattr(Window, "seconds_to_open", lambda self, now: next(closed, len(provider.calls) >= 2))
    result = warm(write("q.jsonl", *map(chat_request, "ABCD")), "--between", "1-5", "--concurrency", 1)
    assert (result.json["fetched"], result.json["stopped_by"]) == (2, "--between")


def test_a_window_may_span_midnight():
    window, midnight = Window.parse("23:00-05:30"), datetime(2026, 1, 1)
    waits = [
        window.seconds_to_open(midnight + timedelta(hours=hour)) / 3600 for hour in (0, 5.25, 5.5, 22, 23)
    ]
    assert waits == [0, 0, 17.5, 1, 0]
    for text in ("night", "25:00-01:00", "02:00-02:00", "24:30-01:00"):
        with pytest.raises(ConfigError):
            Window.parse(text)


def test_a_path_cannot_change_the_address(warm, write):
    row = {"rehit_log": 1, "time": 1, "path": "0/v1/chat/completions", "body": chat_request("A")}
    assert "line 1: a path must start with a slash" in warm(write("q.jsonl", row), "--dry-run").err


def test_a_credential_that_the_configuration_names_is_not_sent(warm, write, provider, tmp_path):
    (tmp_path / "rehit.toml").write_text("credential_headers = ['sig']\nvary_headers = ['sig']")
    row = {"url": "/v1/chat/completions?sig=s", "headers": {"sig": "s"}, "body": chat_request("A")}
    assert warm(write("q.jsonl", row)).json["fetched"] == 1
    assert "sig" not in provider.calls[0].path and "sig" not in provider.calls[0].headers


def test_the_money_limit_holds_where_replies_give_no_usage(warm, write, provider, tmp_path):
    (tmp_path / "rehit.toml").write_text("[prices]\nm = {input = 1000}")
    provider.script.append(Scripted(chat_reply("a") | {"usage": None}))
    result = warm(write("q.jsonl", *map(chat_request, "ABC")), "--concurrency", 1, "--max-money", 0.001)
    assert (len(provider.calls), result.json["stopped_by"]) == (1, "--max-money")


def test_an_answer_that_is_not_stored_counts_against_the_limit(warm, write, provider):
    provider.script.append(Scripted(chat_reply("a") | {"choices": []}))
    result = warm(write("q.jsonl", *map(chat_request, "ABC")), "--concurrency", 1, "--max-requests", 2)
    assert (len(provider.calls), result.json["failed"]) == (2, 1)


def test_what_the_gateway_excludes_is_not_called_fetched(run, write, provider, start_gateway):
    strict = start_gateway("--upstream", provider.url, config="[[exclude]]\npattern = 'pin'")
    write("none.toml")
    result = run(
        "warm", write("q.jsonl", chat_request("pin")), "--gateway", strict.url, "--config", "none.toml"
    )
    assert "0 fetched" in result.out and "did not cache it (rule)" in result.err


def test_a_tenant_chosen_for_the_log_leaves_plain_questions_in(warm, write):
    write("log.jsonl", *({"turns": ["A", "B"], "tenant": name} for name in "aab"))
    result = warm(write("q.jsonl", chat_request("A")), "--follow-ups", "log.jsonl", "--tenant", "a")
    assert (result.json["fetched"], result.json["follow_ups"]) == (2, 1)


def test_samples_are_warmed_only_where_a_request_would_find_them(warm, write, gateway, provider):
    body = chat_request("A", temperature=1)
    result = warm(write("q.jsonl", body))
    assert result.status and "--samples shared" in result.err and not provider.calls

    in_run = {"body": body, "headers": {"Rehit-Run": "old"}}
    result = warm(write("q.jsonl", body, in_run, in_run)).json
    assert (result["fetched"], result["left_out"]) == (2, {"sampled": 1})
    assert [is_hit(gateway.ask("A", {"Rehit-Run": "new"}, temperature=1)) for _ in range(3)] == [1, 1, 0]


def test_end_users_and_unknown_headers_are_warmed_as_they_were_sent(warm, write, gateway):
    rows = [chat_request("A", user="ann"), {"body": chat_request("B"), "headers": {"X-Plan": "gold"}}]
    recorded = {"rehit_log": 1, "time": 1e9, "path": "/v1/chat/completions", "body": chat_request("C")}
    result = warm(write("q.jsonl", *rows, recorded | {"headers": {"x-plan": "0" * 32}})).json
    assert (result["fetched"], result["left_out"]) == (2, {"header": 1})
    assert is_hit(gateway.ask("A", user="ann")) and is_hit(gateway.ask("B", {"X-Plan": "gold"}))
