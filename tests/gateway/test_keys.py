"""What shares an entry and what does not, through the real gateway."""

import json

import pytest

from tests.support.gateway import cache_status, chat_request, is_hit, text_of, wait_for
from tests.support.provider import Provider

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def tool(description):
    return [{"type": "function", "function": {"name": "f", "description": description, "parameters": {}}}]


def schema(*names, kind="string"):
    properties = {name: {"type": kind} for name in names}
    return {
        "type": "json_schema",
        "json_schema": {"name": "s", "schema": {"type": "object", "properties": properties}},
    }


def with_part(part):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, part]}]}


def image(data):
    return with_part({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}})


def pdf(data):
    return with_part({"type": "file", "file": {"filename": "a.pdf", "file_data": data}})


def audio(data):
    return with_part({"type": "input_audio", "input_audio": {"format": "wav", "data": data}})


def thinking(budget):
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


BASES = {
    CHAT: chat_request("Hi"),
    MESSAGES: chat_request("Hi", max_tokens=4096),
    RESPONSES: {"model": "m", "input": "Hi"},
}
DIFFERENT = {
    "tool description": (CHAT, {"tools": tool("a")}, {"tools": tool("b")}),
    "tool choice": (
        CHAT,
        {"tools": tool("a"), "tool_choice": "auto"},
        {"tools": tool("a"), "tool_choice": "none"},
    ),
    "schema field": (CHAT, {"response_format": schema("a")}, {"response_format": schema("a", kind="number")}),
    "schema order": (
        CHAT,
        *({"response_format": schema(*order)} for order in (("why", "what"), ("what", "why"))),
    ),
    "image": (CHAT, image("cmVk"), image("Ymx1")),
    "pdf": (CHAT, pdf("cmVk"), pdf("Ymx1")),
    "audio": (CHAT, audio("cmVk"), audio("Ymx1")),
    "reasoning effort": (CHAT, {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
    "thinking budget": (MESSAGES, thinking(1024), thinking(2048)),
    "system": (MESSAGES, {"system": "Be brief"}, {"system": "Be formal"}),
    "instructions": (RESPONSES, {"instructions": "Be brief"}, {"instructions": "Be formal"}),
    "model": (CHAT, {"model": "m1"}, {"model": "m2"}),
    "top_k": (CHAT, {"top_k": 5}, {"top_k": 50}),
    "unknown field": (CHAT, {"foo": 1}, {"foo": 2}),
    "huge seed": (CHAT, {"seed": 2**70}, {"seed": 2**70 + 1}),
    "timestamp": (MESSAGES, {"system": "It is 10:01"}, {"system": "It is 10:02"}),
}


@pytest.mark.parametrize("change", DIFFERENT)
def test_a_change_to_the_body_is_another_entry(gateway, upstream, change):
    path, one, other = DIFFERENT[change]
    upstream.answer = lambda _: json.dumps({"call": len(upstream.calls)})
    first, second, again = (gateway.post(path, BASES[path] | fields) for fields in (one, other, one))
    assert [is_hit(reply) for reply in (first, second, again)] == [False, False, True]
    assert again.content == first.content != second.content
    assert len(upstream.calls) == 2


@pytest.mark.parametrize("header", ["anthropic-beta", "anthropic-version", "openai-beta"])
def test_a_header_that_changes_the_answer_is_another_entry(gateway, upstream, header):
    replies = [gateway.post(MESSAGES, BASES[MESSAGES], {header: value}) for value in "abab"]
    assert list(map(is_hit, replies)) == [False, False, True, True]


def test_the_path_and_query_count(gateway, upstream):
    paths = [
        f"/openai/deployments/{name}/chat/completions?api-version={version}"
        for name, version in ("a1", "b1", "a2")
    ]
    assert [is_hit(gateway.post(path, BASES[CHAT])) for path in paths * 2] == [False] * 3 + [True] * 3
    assert [call.path for call in upstream.calls] == paths


def test_order_spacing_and_tracing_do_not_count(gateway, upstream):
    body = chat_request("Hi", temperature=0.5, seed=1)
    gateway.post(CHAT, body, {"x-request-id": "1", "traceparent": "a", "x-stainless-retry-count": "0"})
    reordered = json.dumps(dict(reversed(body.items())) | {"service_tier": "auto"}, indent=2).encode()
    headers = {
        "x-request-id": "2",
        "traceparent": "b",
        "x-stainless-retry-count": "1",
        "idempotency-key": "k",
    }
    assert is_hit(gateway.post(CHAT, reordered, headers))


def test_one_model_at_two_services_is_two_entries_unless_they_share_a_name(start_gateway, provider):
    with Provider() as moved:
        with start_gateway("--upstream", provider.url) as gateway:
            gateway.ask("Hi")
        assert not is_hit(start_gateway("--upstream", moved.url).ask("Hi"))
        assert is_hit(start_gateway("--upstream", provider.url.upper() + "/v1/").ask("Hi"))
        moved.reset()
        moved.answer = lambda _: "elsewhere"
        with start_gateway("--upstream", provider.url, "--service", "ours") as gateway:
            first = text_of(gateway.ask("Hi"))
        assert text_of(start_gateway("--upstream", moved.url, "--service", "ours").ask("Hi")) == first


def test_configured_ignore_rules_and_vary_headers(start_gateway, provider):
    config = "vary_headers = ['X-Route']\n[[ignore]]\npattern = '\\d\\d:\\d\\d'\n"
    gateway = start_gateway("--upstream", provider.url, config=config)
    first, second = (BASES[MESSAGES] | {"system": f"It is 10:0{minute}"} for minute in (1, 2))
    gateway.post(MESSAGES, first)
    assert is_hit(gateway.post(MESSAGES, second))
    assert not is_hit(gateway.post(MESSAGES, second, {"x-route": "eu"}))
    assert [call.json for call in provider.calls] == [first, second]


def test_tenants_share_nothing(gateway, upstream):
    callers = [
        ({}, "sk-one"),
        ({}, "sk-two"),
        ({}, None),
        ({"openai-organization": "org"}, "sk-one"),
        ({"x-api-key": "sk-one"}, None),
        ({"x-custom-token": "t"}, "sk-one"),
        ({"cookie": "session=1"}, None),
        ({"cookie": "session=2"}, None),
    ]
    first = [text_of(gateway.ask("A", headers, key)) for headers, key in callers]
    assert len(set(first)) == len(callers)
    assert [text_of(gateway.ask("A", headers, key)) for headers, key in callers] == first


def test_a_credential_in_the_query_names_a_tenant(gateway, upstream):
    hits = [is_hit(gateway.post(f"{CHAT}?key={key}", BASES[CHAT], key=None)) for key in "aba"]
    assert hits == [False, False, True]


def test_per_call_cookies_do_not_name_a_tenant(gateway, upstream):
    gateway.ask("A", {"cookie": "__cf_bm=1; _cfuvid=1"})
    assert is_hit(gateway.ask("A", {"cookie": "__cf_bm=2"}))
    assert is_hit(gateway.ask("A"))


def test_tenant_and_namespace_do_not_run_together(gateway, upstream):
    gateway.ask("A", {"rehit-namespace": "c"}, key="a:b")
    assert not is_hit(gateway.ask("A", {"rehit-namespace": "b:c"}, key="a"))
    assert not is_hit(gateway.ask("A", key="a:b"))
    assert is_hit(gateway.ask("A", {"rehit-namespace": "c"}, key="a:b"))


def test_credentials_are_forwarded_but_neither_stored_nor_logged(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, "--verbose")
    secrets = ["sk-header-canary", "query-canary", "cookie-canary"]
    headers = {"cookie": f"session={secrets[2]}"}
    reply = gateway.post(
        f"{CHAT}?api_key={secrets[1]}", chat_request("prompt-canary"), headers, key=secrets[0]
    )
    assert gateway.admin(f"api/inspect?key={cache_status(reply)['key']}").status_code == 200
    (call,) = provider.calls
    assert (call.headers["authorization"], call.path) == (
        f"Bearer {secrets[0]}",
        f"{CHAT}?api_key={secrets[1]}",
    )
    stored = b"".join(path.read_bytes() for path in gateway.store.iterdir() if path.is_file())
    assert b"prompt-canary" in stored
    assert not any(secret.encode() in stored for secret in secrets)
    gateway.post(f"{CHAT}?api_key={secrets[1]}", chat_request("prompt-canary"), headers, key=secrets[0])
    wait_for(lambda: f"POST {CHAT} 200 hit exact" in gateway.log)
    assert f"POST {CHAT} 200 miss stored absent" in gateway.log
    assert "canary" not in gateway.log
