"""A gateway with a key of its own."""

import hashlib

import pytest

from tests.support.gateway import Gateway, cache_status, chat_request, is_hit, rehit
from tests.support.provider import Provider


@pytest.fixture(scope="module")
def paying(tmp_path_factory):
    keys = f"plain-key,env:SECOND,sha256:{hashlib.sha256(b'third-key').hexdigest()}"
    env = {"OWN": "sk-own", "SECOND": "second-key", "REHIT_CLIENT_KEYS": keys}
    flags = ("--upstream-key", "env:OWN", "--allowed-hosts", "cache.example")
    with (
        Provider() as provider,
        Gateway(tmp_path_factory.mktemp("own"), "--upstream", provider.url, *flags, env=env) as gateway,
    ):
        yield gateway, provider


@pytest.mark.parametrize("key", ["plain-key", "second-key", "third-key"])
def test_a_client_key_is_swapped_for_the_gateways_own(paying, key):
    gateway, provider = paying
    reply = gateway.post(
        "/v1/chat/completions?api_key=x&v=1", chat_request("A"), {"x-api-key": key}, key=None
    )
    assert (reply.status_code, is_hit(reply)) == (200, False)
    call = provider.calls[-1]
    assert (call.headers["authorization"], call.path) == ("Bearer sk-own", "/v1/chat/completions?v=1")
    assert "x-api-key" not in call.headers


@pytest.mark.parametrize("key", [None, "wrong", "sk-own", "env:SECOND"])
def test_other_keys_are_refused(paying, key):
    assert paying[0].ask("A", key=key).status_code == 401


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v1/models", 200),
        ("GET", "/v1/models/org/name", 200),
        ("DELETE", "/v1/models/tuned", 403),
        ("GET", "/v1/models/%2e%2e/files", 403),
        ("GET", "/v1/files", 403),
        ("POST", "/v1/fine_tuning/jobs", 403),
        ("POST", "/v1/threads/t/messages", 403),
        ("GET", "/v1/chat/completions", 403),
    ],
)
def test_only_cached_routes_and_models_are_forwarded(paying, method, path, status):
    gateway, provider = paying
    provider.reset()
    reply = gateway.client.request(
        method, path, json=chat_request("A"), headers={"authorization": "Bearer plain-key"}
    )
    assert (reply.status_code, len(provider.calls)) == (status, status == 200)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "elsewhere.example"}, 403),
        ({"origin": "https://elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:1"}, 200),
        ({"host": "cache.example", "origin": "https://cache.example"}, 200),
    ],
)
def test_a_foreign_host_or_origin_is_refused(paying, headers, status):
    assert paying[0].ask("A", headers, key="plain-key").status_code == status


@pytest.mark.parametrize(
    "flags", [("--model", "any"), ("--upstream", "http://127.0.0.1:9", "--upstream-key", "k")]
)
def test_beyond_loopback_client_keys_are_required(tmp_path, flags):
    result = rehit(tmp_path, "serve", "--host", "0.0.0.0", *flags)
    assert (result.returncode, "--client-keys" in result.stderr) == (2, True)


def test_a_refused_credential_cannot_give_feedback_on_a_pool(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, config="[[groups]]\nname = 'all'\nmembers = ['*']")
    feedback = {"key": cache_status(gateway.ask("A"))["key"], "correct": False}
    assert gateway.post("/rehit/api/feedback", feedback, key="made-up").status_code == 401
    assert gateway.post("/rehit/api/feedback", feedback).json()["purged"] == 1


def test_a_client_key_gets_hits_and_its_controls_count(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, "--client-keys", "sk-one")
    for headers in ({}, {"rehit-namespace": "other"}):
        assert ["hit" in cache_status(gateway.ask("A", headers)) for _ in range(2)] == [False, True]
    assert gateway.purge(namespace="other") == 1


def test_a_browsers_preflight_needs_no_client_key(start_gateway, provider):
    client = start_gateway("--upstream", provider.url, "--client-keys", "sk-one").client
    asking = {"origin": "https://app.test", "access-control-request-method": "POST"}
    assert [client.options("/v1/chat/completions", headers=sent).status_code for sent in (asking, {})] == [
        200,
        401,
    ]


def test_an_admitted_key_admits_no_other_on_the_same_connection(paying):
    keys = ["plain-key", "plain-kez", "plain-key", None]
    statuses = [
        paying[0].ask("A", {"x-request-id": str(n)}, key=key).status_code for n, key in enumerate(keys)
    ]
    assert statuses == [200, 401, 200, 401]


@pytest.mark.parametrize("flags", [(), ("--upstream-key", "sk-own"), ("--prompt-caching", "auto")])
def test_an_inference_server_is_asked_for_a_streams_usage_under_any_flag(start_gateway, flags):
    with Provider(owned_by="vllm") as provider:
        gateway = start_gateway("--upstream", provider.url, *flags)
        gateway.ask("by now the server has said what it is")
        assert "usage" not in gateway.ask("A", stream=True).text
        assert is_hit(gateway.ask("A"))


@pytest.mark.parametrize(
    ("key", "sent"),
    [("sk-ant-api03-own", ("sk-ant-api03-own", None)), ("a-token", (None, "Bearer a-token"))],
)
def test_its_own_anthropic_key_goes_in_anthropics_header(start_gateway, provider, key, sent):
    gateway = start_gateway("--upstream", provider.url, "--upstream-key", key)
    headers = {"x-api-key": "the-clients", "anthropic-version": "2023-06-01"}
    gateway.post("/v1/messages", chat_request("A", max_tokens=9), headers, key=None)
    seen = provider.calls[-1].headers
    assert (seen.get("x-api-key"), seen.get("authorization")) == sent
