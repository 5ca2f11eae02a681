"""Bad input, upstream failures, and all that is passed on untouched."""

import gzip
import json
import socket

import pytest

from tests.support.gateway import cache_status, chat_request, is_hit, text_of
from tests.support.provider import Provider, Scripted, chat_reply

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    "reply",
    [
        Scripted({"error": {"message": "slow down"}}, 429, headers={"retry-after": "3"}),
        Scripted({"error": {"message": "oops"}}, 500),
        Scripted({"error": {"message": "oops"}}),
        Scripted({**chat_reply("x"), "choices": []}),
        Scripted(chat_reply("")),
        Scripted(b"<html>Sign in</html>", content_type="text/html"),
        Scripted(b"", 307, headers={"location": "/elsewhere"}),
    ],
)
def test_what_is_no_answer_passes_through_and_is_not_stored(gateway, upstream, reply):
    upstream.script.append(reply)
    first = gateway.ask("A")
    assert first.status_code == reply.status
    assert first.content == (reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode())
    assert all(first.headers[name] == value for name, value in reply.headers.items())
    assert text_of(gateway.ask("A")) == "answer 2"


@pytest.mark.parametrize("reply", [Scripted([b'{"choices": ['], drop=True), Scripted({}, 999)])
def test_a_plain_reply_that_breaks_off_or_has_no_real_status_is_502(gateway, upstream, reply):
    upstream.script.append(reply)
    assert gateway.ask("A").status_code == 502


def test_an_encoding_that_the_gateway_cannot_undo_stays_named(gateway, upstream):
    upstream.script.append(Scripted(b"\x1f\x9dpacked", headers={"content-encoding": "compress"}))
    reply = gateway.ask("A")
    assert (reply.headers["content-encoding"], reply.content) == ("compress", b"\x1f\x9dpacked")
    assert not is_hit(gateway.ask("A"))


def test_the_reply_to_head_keeps_its_length(gateway, upstream):
    upstream.script.append(Scripted(b"12345"))
    assert gateway.client.head("/v1/files/f/content").headers["content-length"] == "5"


def test_an_unreachable_upstream_gives_502_while_hits_go_on(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url)
    gateway.ask("A")
    provider.close()
    failed = gateway.post("/v1/messages?key=query-canary", chat_request("B", max_tokens=9))
    assert (failed.status_code, failed.json()["type"]) == (502, "error")
    assert provider.url in failed.text and "canary" not in failed.text
    assert gateway.client.get("/v1/models").status_code == 502
    assert is_hit(gateway.ask("A"))


@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff\xfe", b'{"a":' * 201 + b"1" + b"}" * 201, b"[" * 1_000_000]
)
@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/embeddings"])
def test_a_body_that_is_not_json_or_too_deep_gets_400_in_the_providers_shape(gateway, upstream, path, body):
    reply = gateway.post(path, body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert (reply.json().get("type") == "error") == (path == "/v1/messages")
    assert "cache-status" not in reply.headers
    assert upstream.calls == []


def test_a_body_over_the_limit_is_refused_before_it_is_sent(gateway, upstream):
    host, port = gateway.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: 64000001\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("target", ["*", "*@{other}/v1/models", "*@{other}" + CHAT])
def test_a_client_cannot_name_the_host(gateway, upstream, target):
    host, port = gateway.url.removeprefix("http://").split(":")
    body = json.dumps(chat_request("A"))
    with Provider() as other, socket.create_connection((host, int(port)), timeout=60) as connection:
        line = f"POST {target.format(other=other.url.removeprefix('http://'))} HTTP/1.1"
        connection.sendall(f"{line}\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 400")
        assert other.calls == upstream.calls == []


def test_the_limit_is_configurable_and_holds_for_chunked_bodies(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, "--max-body", "1KB")
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        reply = gateway.client.post("/v1/messages", content=content)
        assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")
    assert gateway.client.post("/v1/files", content=b" " * 1001).status_code == 200


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("Rehit-TTL", "soon"),
        ("Rehit-TTL", "-1"),
        ("Rehit-Sample", "0"),
        ("Rehit-Match", "fuzzy"),
        ("Rehit-Max-Error", "nan"),
        ("Rehit-Tags", "rehit:credential:x"),
        ("Rehit-Namespace", "x" * 300),
        ("Rehit-Tag", "a"),
        ("Cache-Control", "max-age=soon"),
    ],
)
def test_a_wrong_header_is_named(gateway, upstream, name, value):
    reply = gateway.ask("A", {name: value})
    assert reply.status_code == 400
    assert name.lower() in reply.json()["error"]["message"].lower()


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/v1/responses", {"model": "m", "input": "A", "conversation": "conv_0"}, "stateful"),
        ("/v1/responses", {"model": "m", "input": "A", "tools": [{"type": "web_search"}]}, "hosted-tool"),
        ("/v1/threads/t/messages", {"role": "user", "content": "A"}, "route"),
        ("/v1/vector_stores", {"name": "A"}, "route"),
    ],
)
def test_what_is_never_cached(gateway, upstream, path, body, reason):
    for _ in range(2):
        assert cache_status(gateway.post(path, body)) == {"fwd": "bypass", "detail": reason}
    assert [call.json for call in upstream.calls] == [body, body]


def test_other_routes_are_forwarded_untouched(gateway, upstream):
    upload = bytes(range(256)) * 20_000
    upstream.script.append(
        Scripted(b"done", 201, "text/plain", {"x-request-id": "7", "cache-status": "cdn; hit"})
    )
    reply = gateway.client.put(
        "/v1/files/a%2Fb?x=%20y&x=2", content=upload, headers={"x-mine": "1", "te": "trailers"}
    )
    (call,) = upstream.calls
    assert (call.method, call.path, call.body) == ("PUT", "/v1/files/a%2Fb?x=%20y&x=2", upload)
    assert (call.headers["x-mine"], call.headers["content-length"]) == ("1", str(len(upload)))
    assert "te" not in call.headers and "content-type" not in call.headers
    assert (reply.status_code, reply.text, reply.headers["x-request-id"]) == (201, "done", "7")
    assert reply.headers["cache-status"] == "cdn; hit, rehit; fwd=bypass; detail=route"
    assert gateway.client.head("/v1/models").status_code == 200


def test_a_replay_is_decoded_and_has_no_headers_of_the_first_call(gateway, upstream):
    once = {"x-ratelimit-remaining-tokens": "9", "set-cookie": "session=1"}
    packed = gzip.compress(json.dumps(chat_reply("zipped")).encode())
    upstream.script.append(Scripted(packed, headers={"content-encoding": "gzip", **once}))
    first = gateway.ask("A")
    gateway.client.cookies.clear()
    second = gateway.ask("A")
    assert text_of(first) == text_of(second) == "zipped"
    assert all(name in first.headers and name not in second.headers for name in once)
    gateway.ask("B", key="sk-two")
    assert "cookie" not in upstream.calls[-1].headers


def test_a_base_url_without_v1_reaches_an_upstream_given_with_it(start_gateway, provider):
    gateway = start_gateway("--upstream", f"{provider.url}/api/v1")
    gateway.post("/chat/completions", chat_request("A"))
    assert is_hit(gateway.ask("A"))
    gateway.ask("B")
    assert [call.path for call in provider.calls] == [f"/api{CHAT}"] * 2


def test_paths_and_models_can_go_to_different_services(start_gateway, provider):
    with Provider() as other:
        config = f"""
            [[services]]
            upstream = "{other.url}"
            paths = ["*/messages"]
            [[services]]
            upstream = "{other.url}"
            models = ["small-*"]
        """
        gateway = start_gateway("--upstream", provider.url, config=config)
        for _ in range(3):
            gateway.post("/v1/messages", chat_request("A", max_tokens=9))
            gateway.ask("A", model="small-1")
            gateway.ask("A")
        assert (len(other.calls), len(provider.calls)) == (2, 1)
        alone = start_gateway(config=config).ask("A")
        assert (alone.status_code, "'m'" in alone.text) == (404, True)


def test_paths_that_differ_upstream_share_no_entry(gateway, upstream):
    for path in ("/v1/completions", "/completions"):
        assert not is_hit(gateway.post(path, {"model": "m", "prompt": "A"}))


def test_a_service_can_take_every_request_of_anthropics_clients(start_gateway, provider):
    with Provider() as other:
        config = f"[[services]]\nupstream = '{other.url}'\nclient = 'anthropic'"
        gateway = start_gateway("--upstream", provider.url, config=config)
        gateway.client.get("/v1/models", headers={"anthropic-version": "2023-06-01"})
        gateway.client.get("/v1/files")
        assert ([call.path for call in other.calls], len(provider.calls)) == (["/v1/models"], 1)
