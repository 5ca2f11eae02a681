import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.core.errors import ConfigError
from rehit.protocols.base import MAX_DEPTH, BadRequest
from rehit.protocols.ignore import IgnoreRule
from rehit.protocols.registry import api_named, find_api
from tests.protocols.support import HI, REQUESTS, TEXT_APIS, WITH_USAGE, identity, parse

CHAT = api_named("chat")
MARK = {"cache_control": {"type": "ephemeral"}}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def tool(**function):
    return [{"type": "function", "function": {"name": "f"} | function}]


def schema(*names):
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}}


def structured(*names):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema(*names)}}


def using(arguments):
    call = {"type": "tool_use", "id": "t", "name": "f", "input": arguments}
    return [*HI, {"role": "assistant", "content": [call]}]


def raw(field):
    return CHAT.parse(b'{"model":"m","messages":[],%b}' % field, {})


@pytest.mark.parametrize(
    ("name", "field", "first", "second"),
    [
        ("chat", "model", "m1", "m2"),
        ("chat", "tools", tool(description="a"), tool(description="b")),
        ("chat", "tool_choice", "auto", "required"),
        ("chat", "response_format", structured("a"), structured("b")),
        ("chat", "response_format", structured("reason", "answer"), structured("answer", "reason")),
        ("chat", "tools", tool(parameters=schema("a", "b")), tool(parameters=schema("b", "a"))),
        ("chat", "tools", tool(parameters=schema("a")), tool(parameters=schema("a", "cache_control"))),
        ("chat", "reasoning_effort", "low", "high"),
        ("chat", "top_k", 5, 50),
        ("chat", "foo", 1, 2),
        ("chat", "foo", 1, True),
        ("chat", "foo", {"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ("chat", "seed", 2**64, 2**64 + 1),
        ("chat", "seed", 10**40, 10**40 + 1),
        ("chat", "stream_options", {"new": 1}, {"new": 2}),
        ("chat", "messages", [HI[0] | {"name": "a"}], [HI[0] | {"name": "b"}]),
        ("chat", "messages", [HI[0] | {"usage": 1}], [HI[0] | {"usage": 2}]),
        ("chat", "messages", asking("\ud800"), asking("\ud801")),
        ("chat", "messages", asking("\ud800"), asking("?")),
        ("chat", "messages", asking("\u00e9"), asking("e\u0301")),
        *[
            ("chat", "messages", *(asking({"type": kind, kind: {field: data}}) for data in ("red", "blue")))
            for kind, field in (("image_url", "url"), ("input_audio", "data"), ("file", "file_data"))
        ],
        ("completions", "prompt", [1, 2], [[1], [2]]),
        ("responses", "instructions", "Be brief", "Be formal"),
        (
            "responses",
            "text",
            {"format": {"schema": schema("a", "b")}},
            {"format": {"schema": schema("b", "a")}},
        ),
        ("messages", "system", "Be brief", "Be formal"),
        ("messages", "thinking", {"budget_tokens": 1024}, {"budget_tokens": 2048}),
        ("messages", "messages", using({"a": 1, "b": 2}), using({"b": 2, "a": 1})),
        ("messages", "messages", using({}), using(MARK)),
        ("messages", "messages", using({}), using({"usage": None})),
        ("embeddings", "dimensions", 256, 512),
    ],
)
def test_what_changes_the_answer_changes_the_key(name, field, first, second):
    assert len({identity(name), identity(name, **{field: first}), identity(name, **{field: second})}) == 3


@pytest.mark.parametrize("header", ["anthropic-beta", "anthropic-version", "openai-beta"])
def test_headers_that_change_the_answer(header):
    assert identity("messages", headers={header: "a"}) != identity("messages", headers={header: "b"})
    assert header in api_named("messages").header_names


def test_headers_that_do_not():
    noise = {"x-stainless-retry-count": "2", "traceparent": "00", "x-request-id": "7"}
    first = identity("messages", headers={"anthropic-beta": "a, b"} | noise)
    assert first == identity("messages", headers={"anthropic-beta": "b,a"})


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("chat", WITH_USAGE),
        ("chat", {"user": "u", "metadata": {"a": "b"}, "store": True, "prompt_cache_key": "k"}),
        ("chat", {"messages": [{"content": "Hi", "role": "user"} | MARK]}),
        ("completions", {"user": "u"} | WITH_USAGE),
        ("responses", {"safety_identifier": "u", "store": False, "stream": True}),
        ("messages", {"metadata": {"user_id": "u"}, "stream": True} | MARK),
        ("messages", {"messages": asking({"type": "text", "text": "Hi"} | MARK)}),
        ("embeddings", {"input": ["Hi"], "encoding_format": "base64", "user": "u"}),
    ],
)
def test_harmless_fields(name, fields):
    assert identity(name, **fields) == identity(name)


def test_a_whole_temperature_is_one_number():
    assert (
        identity("chat", temperature=1)
        == identity("chat", temperature=1.0)
        != identity("chat", temperature=True)
    )


def test_replayed_reasoning_makes_the_end_user_count():
    history = [*HI, {"type": "reasoning", "id": "r", "summary": []}]
    first, second = (identity("responses", input=history, safety_identifier=user) for user in "ab")
    assert first != second


def test_metadata_appended_to_history_does_not_count():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    plain = {"role": "assistant", "tool_calls": [call]}
    dumped = plain | {"content": None, "refusal": None, "annotations": [], "usage": {"total_tokens": 3}}
    dumped["tool_calls"] = [call | {"index": 0, "function": call["function"] | {"parsed_arguments": {}}}]
    assert identity("chat", messages=[*HI, plain]) == identity("chat", messages=[*HI, dumped])
    thought = plain | {"reasoning_content": "hm"}
    assert identity("chat", messages=[*HI, plain]) != identity("chat", messages=[*HI, thought])


@pytest.mark.parametrize(
    "field",
    [
        b'"model":"other"',
        b'"x":{"a":1,"a":2}',
        b'"x":"\\u003a","y":1,"y":2',
        b'"x":0.1000000000000000000001',
        b'"x":1e400',
        b'"x":1e-400',
        b'"x":' + b"9" * 5000,
        b'"stream":"yes"',
    ],
)
def test_json_that_servers_read_differently_is_passed_on(field):
    assert raw(field).bypass == "unusual"


@pytest.mark.parametrize(
    "field", [b'"x":"a\\u003ab"', b'"x" : 0.69999999999999996', b'"x":1.5e-7', b'"x":0e9']
)
def test_rare_but_clear_json_is_cached(field):
    assert not raw(field).bypass


@pytest.mark.parametrize("body", [b"", b"{", b"hello", b'{"messages":[],"x":NaN}', b'{"messages":["\xff"]}'])
def test_a_body_that_is_not_json_is_refused(body):
    with pytest.raises(BadRequest, match="not valid JSON"):
        CHAT.parse(body, {})


@pytest.mark.parametrize("padding", [b'""', b'"%b"' % (b"x" * 9000), b'"\\ud800"'])
def test_depth_limit(padding):
    def nested(depth):
        return raw(b'"p":%b,"x":%b' % (padding, b"[" * (depth - 1) + b"]" * (depth - 1)))

    assert not nested(MAX_DEPTH).bypass
    for depth in (MAX_DEPTH + 1, 500_000):
        with pytest.raises(BadRequest, match="nested deeper"):
            nested(depth)
    assert not raw(b'"x":"%b"' % (b"[" * 999)).bypass


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("chat", {"web_search_options": {}}, "hosted-tool"),
        ("chat", {"model": "gpt-4o-search-preview"}, "hosted-tool"),
        ("chat", {"model": "a/b:online"}, "hosted-tool"),
        ("chat", {"model": "nousresearch/hermes", "plugins": [], "web_search_options": None}, None),
        ("chat", {"plugins": [{"id": "web"}]}, "hosted-tool"),
        ("chat", {"tools": [{"type": "openrouter:datetime"}]}, "hosted-tool"),
        ("chat", {"tools": [*tool(), {"type": "custom"}]}, None),
        ("chat", {"headers": {"content-encoding": "gzip"}}, "encoded"),
        ("responses", {"previous_response_id": "r"}, None),
        ("responses", {"previous_response_id": None, "background": False, "store": True}, None),
        ("responses", {"conversation": "c"}, "stateful"),
        ("responses", {"background": True}, "stateful"),
        ("responses", {"prompt": {"id": "p"}, "input": None}, "stateful"),
        ("responses", {"input": [{"id": "msg_1"}]}, None),
        ("responses", {"input": [{"type": "item_reference", "id": "i"}]}, None),
        ("responses", {"tools": [{"type": "tomorrows_tool"}]}, "hosted-tool"),
        (
            "responses",
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
            "hosted-tool",
        ),
        ("responses", {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}, "hosted-tool"),
        ("responses", {"tools": [{"type": "function"}, {"type": "computer_use_preview"}]}, None),
        ("responses", {"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        ("messages", {"container": "c"}, "stateful"),
        ("messages", {"diagnostics": {"previous_message_id": "m"}}, "stateful"),
        ("messages", {"mcp_servers": [{}]}, "hosted-tool"),
        ("messages", {"tools": [{"type": "web_search_20250305"}]}, "hosted-tool"),
        ("messages", {"tools": [{"name": "f"}, {"type": "bash_20250124"}]}, None),
        ("messages", {"max_tokens": 0}, "prewarm"),
        ("embeddings", {"input": []}, "unusual"),
        ("embeddings", {"input": ["a", 1]}, "unusual"),
        ("embeddings", {"late_chunking": True}, "unusual"),
    ],
)
def test_bypass(name, fields, reason):
    assert parse(name, **fields).bypass == reason


def test_routes():
    assert find_api("POST", "/openai/deployments/d/chat/completions").name == "chat"
    assert find_api("POST", "/v2/models/m/versions/2/infer").name == "kserve"
    assert api_named("kserve").parse(b'{"inputs":[]}', {}, path="/v2/models/my%20net/infer").model == "my net"
    assert (
        CHAT.model_in("/openai/deployments/d/chat/completions"),
        CHAT.model_in("/v1/chat/completions"),
    ) == ("d", "")
    assert find_api("GET", "/v1/responses") is None
    assert find_api("POST", "/v1/messages/batches") is None
    assert find_api("POST", "/v1/threads/t/messages").parse(b'{"role":"user","content":"Hi"}', {}) is None
    assert CHAT.parse(b"[]", {}) is None


@pytest.mark.parametrize(
    ("name", "with_system"),
    [
        ("chat", lambda text: {"messages": [{"role": "system", "content": text}, *HI]}),
        ("responses", lambda text: {"instructions": text}),
        ("messages", lambda text: {"system": [{"type": "text", "text": t} for t in (text, "Be brief")]}),
    ],
)
def test_an_ignored_timestamp(name, with_system):
    rules = [IgnoreRule(pattern=r"^Time: .*$")]
    early, late, other = (with_system(text) for text in ("Time: 1\nA", "Time: 2\nA", "Time: 2\nB"))
    assert identity(name, **early) != identity(name, **late)
    assert identity(name, ignore=rules, **early) == identity(name, ignore=rules, **late)
    assert identity(name, ignore=rules, **early) != identity(name, ignore=rules, **other)
    assert parse(name, ignore=rules, **early).body == REQUESTS[name] | early


def test_an_ignore_rule_keeps_to_its_roles_fields_and_model():
    first, second = ({"messages": [{"role": "user", "content": f"Time: {n}"}]} for n in (1, 2))
    for rule, is_shared in (
        (IgnoreRule(pattern=r"\d"), False),
        (IgnoreRule(pattern=r"\d", roles=("user",)), True),
        (IgnoreRule(pattern=r"\d", roles=("user",), model="gpt*"), False),
    ):
        assert (
            identity("chat", ignore=[rule], **first) == identity("chat", ignore=[rule], **second)
        ) is is_shared
    rules = [IgnoreRule(field="extra.trace")]
    assert identity("chat", ignore=rules, extra={"trace": 1, "k": 1}) == identity("chat", extra={"k": 1})


@pytest.mark.parametrize(
    "fields", [{}, {"pattern": "("}, {"field": "messages"}, {"pattern": "a", "roles": ("x",)}]
)
def test_a_wrong_ignore_rule_is_named(fields):
    with pytest.raises(ConfigError, match="ignor"):
        IgnoreRule(**fields)


WORDS = st.sampled_from(["type", "role", "content", "text", "tools", "user", "assistant", "tool_calls", "id"])
TEXTS = WORDS | st.text(st.characters(), max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@given(VALUES, VALUES)
def test_keys_differ_exactly_when_values_do(first, second):
    is_equal = json.dumps(first) == json.dumps(second)
    assert (identity("chat", extra=first) == identity("chat", extra=second)) == is_equal
    assert (
        identity("messages", messages=using(first)) == identity("messages", messages=using(second))
    ) == is_equal


@given(st.integers(), st.sampled_from([None, 0, 2]), st.booleans())
def test_layout_and_field_order_do_not_count(seed, indent, is_ascii):
    def shuffled(value):
        if isinstance(value, dict):
            return {name: shuffled(value[name]) for name in order.sample(list(value), len(value))}
        return [shuffled(item) for item in value] if isinstance(value, list) else value

    order = random.Random(seed)
    image = {"type": "image_url", "image_url": {"url": "http://a", "detail": "low"}}
    fields = {"messages": asking({"type": "text", "text": "é: 😀"}, image), "seed": 1, "top_p": 0.5}
    body = json.dumps(shuffled(REQUESTS["chat"] | fields), indent=indent, ensure_ascii=is_ascii)
    assert CHAT.parse(body.encode(), {}).identity == identity("chat", **fields)


@pytest.mark.parametrize("name", TEXT_APIS)
@given(turns=st.lists(VALUES, max_size=3), value=VALUES)
def test_any_json_can_be_parsed_and_described(name, turns, value):
    api = api_named(name)
    fields = dict.fromkeys(("tools", "system", "text", "stream_options", "n", "model"), value)
    query = parse(name, ignore=[IgnoreRule(pattern="a")], **fields, **{api.prompt_field: turns})
    assert json.loads(query.identity)[1].keys() == query.canonical.keys()
    assert isinstance(api.conversation(query).question, str)
    assert all(isinstance(segment.text, str) for segment in api.prefix(query))
