import tomllib

import pytest

from rehit.replay.explain.volatile import find_volatile
from tests.support.gateway import cache_status, chat_request, is_hit, wait_for
from tests.support.provider import Scripted, chat_reply

MANUAL = "You are the help desk of a bank. Answer briefly.\n" * 20


def with_system(system, question="Hi", **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"model": "m", "messages": messages, **fields}


@pytest.fixture
def explain(run, write):
    def explain(one, other):
        result = run("explain", write("a.json", one), write("b.json", other), "--json")
        assert result.status == 0, result.err
        return result.json

    return explain


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("Current time: {}", ("2026-03-01T09:59:58Z", "2026-03-02T10:00:03Z", "2027-11-12T23:01:00Z")),
        ("Today is {}.", ("Monday, March 2, 2026", "Tuesday, March 31, 2026", "Friday, May 1, 2026")),
        ("The user's clock says {} (UTC)", ("9:05 AM", "11:40 PM", "1:00 PM")),
        ("{}", ("2026-03-01 09:59:58.123", "2026-03-01 10:00:00.5", "2026-03-09 10:00:00.77")),
        ("[request id: {}]", ("req_8f2a", "req_77b0", "req_c")),
        ("x-billing-header: cc_version=2.1; cch={};", ("a1b2c", "9ffe0", "00000")),
        ("now={}", ("1767000000", "1767000555", "1800000000")),
    ],
)
def test_the_suggested_rule_joins_these_requests_and_later_ones(explain, tmp_path, template, values):
    one, other, later = (with_system(f"{template.format(value)}\n{MANUAL}") for value in values)
    found = explain(one, other)
    assert not found["same_key"] and found["rules_suffice"]
    assert [difference["field"] for difference in found["differences"]] == ["messages[0].content"]
    assert found["prefix"]["place"] == "messages[0]" and found["prefix"]["lost"] > 0.95
    (tmp_path / "rehit.toml").write_text(found["ignore_rules"])
    assert explain(one, other)["same_key"] and explain(one, later)["same_key"]


def test_a_rule_leaves_other_dates_in_the_key(explain, tmp_path):
    def request(today, closing):
        return with_system(f"Today is {today}\nWe close on {closing}")

    rules = explain(request("2026-03-01", "2026-05-01"), request("2026-03-02", "2026-05-01"))["ignore_rules"]
    (tmp_path / "rehit.toml").write_text(rules)
    assert not explain(request("2026-03-01", "2026-05-01"), request("2026-03-01", "2026-06-01"))["same_key"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("The limit is 5", "The limit is 10"),
        ("Name: Alice", "Name: Bob"),
        ("Customer: 3f2b1c9e-0000-4000-8000-000000000001", "Customer: 3f2b1c9e-0000-4000-8000-000000000002"),
        ("Date of birth: 1990-01-01", "Date of birth: 1991-02-02"),
        ("Time: 10:00. Be brief", "Time: 10:01. Be formal"),
    ],
)
def test_no_rule_is_offered_for_what_changes_the_answer(one, other):
    assert find_volatile(one, other) == []


def test_says_what_a_timestamp_costs_even_when_the_questions_differ(run, write):
    write("a.json", with_system(f"Current time: 10:00:01. {MANUAL}", "Lock my card"))
    write("b.json", with_system(f"Current time: 10:07:30. {MANUAL}", "What is my limit?"))
    said = run("explain", "a.json", "b.json").out
    assert "A timestamp in the system prompt costs 98% of this prefix" in said
    assert "part in messages[0], at character 18" in said and "though more differs" in said
    assert tomllib.loads(said[said.index("[[ignore]]") :]) == {
        "ignore": [{"pattern": r"Current time: \d+:\d+:\d+"}]
    }


def test_names_each_field_and_offers_a_rule_only_for_an_id(explain):
    found = explain(
        chat_request("Hi", temperature=0, request_id="1"), chat_request("Hi", top_k=5, request_id="2")
    )
    sides = {difference["field"]: (difference["a"], difference["b"]) for difference in found["differences"]}
    assert sides == {"request_id": ("1", "2"), "temperature": ("0.0", None), "top_k": (None, "5")}
    assert found["ignore_rules"] == "[[ignore]]\nfield = 'request_id'" and not found["rules_suffice"]


def test_sees_order_white_space_and_scope(explain):
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    one = {"body": chat_request("Hi", tools=tools), "headers": {"Rehit-Namespace": "v1"}}
    found = explain(one, chat_request("Hi\n", tools=tools[::-1]))
    notes = {difference["field"]: difference["note"] for difference in found["differences"]}
    assert notes == {"namespace": "", "messages[0].content": "white space", "tools": "order"}
    assert found["prefix"]["place"] == "tools"


def test_says_when_nothing_that_counts_differs_or_nothing_is_cached(explain):
    found = explain(chat_request("Hi"), chat_request("Hi", stream=True))
    assert found["same_key"] and "does not count: stream" in found["summary"]
    stateful = {"model": "m", "input": "Hi", "conversation": "c"}
    assert explain(stateful, stateful)["summary"] == "Neither request is cached (stateful)."
    batches = ({"model": "e", "input": texts} for texts in (["a", "b"], ["b", "c", "a"]))
    assert "A has 2 of B's 3" in explain(*batches)["summary"]


def test_a_prompt_cannot_steer_the_terminal(run, write):
    said = run("explain", write("a.json", chat_request("\x1b[2J")), write("b.json", chat_request("b"))).out
    assert "\x1b" not in said and r"\x1b[2J" in said


def test_bad_input_gets_a_message(run, write):
    write("one.json", chat_request("a")), write("two.json", chat_request("a"), chat_request("b"))
    assert "must hold one request" in run("explain", "one.json", "two.json").err
    assert "no request is here" in run("explain", "one.json", write("none.json", {"x": 1})).err
    assert "there is no store" in run("explain", "one.json", "--store", "absent").err


def test_explains_a_miss_against_a_real_store(run, write, start_gateway, provider):
    gateway, path = start_gateway("--upstream", provider.url), "/v1/chat/completions"
    stored, missed = (with_system(f"Time: 10:0{minute}\n{MANUAL}", "Lock my card") for minute in (1, 2))
    key = cache_status(gateway.post(path, stored))["key"]
    gateway.post(path, with_system(f"Time: 10:02\n{MANUAL}", "What is my limit?"))
    gateway.ask("brief", {"Rehit-TTL": "0.01"})

    def explain(name):
        return run("explain", name, "--store", gateway.store, "--json").json

    wait_for(lambda: "expired at" in explain(write("brief.json", chat_request("brief")))["summary"])
    found = explain(write("missed.json", missed))
    assert found["nearest_key"] == key and found["rules_suffice"]
    assert "stored and fresh" in explain(write("stored.json", stored))["summary"]
    for credential, fields in (("sk-one", []), ("sk-two", ["tenant"])):
        found = explain(
            write("as.json", {"body": stored, "headers": {"Authorization": f"Bearer {credential}"}})
        )
        assert [difference["field"] for difference in found["differences"]] == fields

    reply = gateway.post(path, missed)
    assert not is_hit(reply)
    assert wait_for(lambda: explain(cache_status(reply)["key"]))["nearest_key"] == key


@pytest.mark.parametrize("other", [{"prompt": "A"}, {"input": "A", "store": False}])
def test_bare_bodies_of_two_apis_each_go_to_their_own_route(run, write, other):
    chat = {"model": "m", "messages": [{"role": "user", "content": "A"}]}
    result = run("explain", write("a.json", chat), write("b.json", {"model": "m", **other}), "--json")
    assert result.json["differences"][0]["field"] == "address"


def test_a_miss_on_a_form_or_a_header_blames_no_other_entry(run, start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url)

    def explain(reply):
        key = cache_status(reply)["key"]
        return wait_for(lambda: run("explain", key, "--store", gateway.store, "--json").json)

    gateway.ask("Something else")
    provider.script.append(Scripted(chat_reply("Hi", audio={"id": "a", "data": "AAAA"})))
    gateway.ask("A")
    streamed = gateway.ask("A", stream=True)
    assert cache_status(streamed)["detail"] == "form"
    gateway.ask("B", {"X-Job": "1"})
    (difference,) = explain(gateway.ask("B", {"X-Job": "2"}))["differences"]
    assert difference["field"] == "headers.x-job"
    assert "another form" in explain(streamed)["summary"] and not explain(streamed)["differences"]
