"""Several services behind one port, and what each of them is sent."""

import gzip
import json
import re
import time
from base64 import urlsafe_b64encode

import boto3
import openai
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from rehit.gateway.services import base_url_hint
from rehit.settings.gateway import Service
from tests.support.gateway import cache_status, chat_request, is_hit, text_of
from tests.support.provider import Provider, Scripted

CHAT = "/v1/chat/completions"
NO_METADATA = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SHARED_CREDENTIALS_FILE": "none",
    "AWS_CONFIG_FILE": "none",
}


@pytest.fixture
def other():
    with Provider() as running:
        yield running


def test_a_prefix_takes_its_requests_and_is_stripped(start_gateway, provider, other):
    config = f"""
        [[services]]
        upstream = "{other.url}/openai/v1"
        prefix = "/groq"
        models = ["m", ""]
        [[services]]
        upstream = "{provider.url}"
        models = ["m", ""]
    """
    gateway = start_gateway(config=config)
    for _ in range(3):
        assert text_of(gateway.post(f"/groq{CHAT}", chat_request("A"))) == "answer 1"
        gateway.post(CHAT, chat_request("A"))
    assert is_hit(gateway.post("/groq/chat/completions", chat_request("A")))
    gateway.client.get("/groq/v1/files")
    gateway.client.get("/groqx/v1/files")
    assert gateway.post(f"/groq{CHAT}", chat_request("A", model="x")).status_code == 404
    assert [call.path for call in other.calls] == [f"/openai{CHAT}", "/openai/v1/files"]
    assert [call.path for call in provider.calls] == [CHAT, "/groqx/v1/files"]


def test_a_key_and_body_reach_only_the_service_that_the_model_names(start_gateway, provider, other):
    config = f'[[services]]\nupstream = "{other.url}"\nmodels = ["two-*"]'
    gateway = start_gateway("--upstream", provider.url, config=config)
    body = json.dumps(chat_request("A", model="two-1")).encode()
    gateway.post("/v1/audio/speech", {"model": "two-1", "input": "A"})
    gateway.post("/v1/videos", body)
    gateway.post(CHAT, gzip.compress(body), {"content-encoding": "gzip"})
    gateway.client.post("/v1/images/edits", files={"image": b"x" * 3_000_000, "model": (None, "two-1")})
    gateway.client.get("/v1/models/two-1")
    gateway.client.get("/v1/realtime?model=two-1")
    assert gateway.post(CHAT, b"\x28\xb5", {"content-encoding": "zstd"}).status_code == 400
    assert (len(other.calls), provider.calls) == (6, [])
    gateway.client.post("/v1/files", files={"file": b"x" * 3_000_000})
    assert len(provider.calls) == 1


def test_the_banners_base_url_works_for_an_upstream_that_does_not_end_in_v1(start_gateway, provider):
    gateway = start_gateway("--upstream", f"{provider.url}/v1beta/openai/")
    base_url = re.search(r"base URL +(\S+)", gateway.log)[1]
    openai.OpenAI(base_url=base_url, api_key="k").chat.completions.create(**chat_request("A"))
    assert provider.calls[0].path == "/v1beta/openai/chat/completions"


@pytest.mark.parametrize(
    ("upstream", "hint"),
    [("openai", "U/p/v1"), ("openrouter", "U/p/v1"), ("gemini", "U/p"), ("http://a/x/v1/", "U/p/v1")],
)
def test_base_urls(upstream, hint):
    assert base_url_hint(Service(upstream, prefix="p/"), "U") == hint


@pytest.mark.parametrize("server", ["vllm", "sglang", "rehit"])
def test_each_tenant_gets_a_cache_salt_which_an_erasure_changes(start_gateway, server):
    with Provider(owned_by=server) as upstream:
        gateway = start_gateway("--upstream", upstream.url)

        def salt(key, **fields):
            gateway.ask(str(len(upstream.calls)), key=key, **fields)
            return upstream.calls[-1].json["cache_salt"]

        one, two = salt("one"), salt("two")
        assert one == salt("one", user="ann") != two != salt("one", cache_salt=two)
        assert ("vllm_xargs" in upstream.calls[0].json) == (server == "vllm")
        gateway.purge(user="ann")
        renewed = salt("one")
        gateway.purge(credential="one")
        assert len({one, renewed, salt("one")}) == 3
        assert salt("two") == two

        upstream.script.append(Scripted({"error": {"message": "'cache_salt' is not supported"}}, 400))
        assert gateway.ask("old server").status_code == 200


def test_a_server_that_starts_after_the_gateway_gets_a_salt_with_its_first_prompt(start_gateway):
    with Provider(owned_by=None) as upstream:
        gateway = start_gateway("--upstream", upstream.url)
        upstream.script.append(Scripted(status=503))
        assert gateway.ask("A").status_code == 503
        upstream.owned_by = "vllm"
        gateway.ask("A")
        assert "cache_salt" in upstream.calls[-1].json


def test_another_server_gets_the_body_as_it_was_sent(gateway, upstream):
    gateway.post(CHAT, body := json.dumps(chat_request("A"), indent=3).encode())
    assert upstream.calls[0].body == body


def bedrock(url, access_key):
    session = boto3.Session(access_key, "client secret", region_name="eu-west-1")
    return session.client("bedrock-runtime", endpoint_url=url)


CONVERSE = {
    "modelId": "arn:aws:bedrock:eu-west-1:1:inference-profile/eu.amazon.nova-lite-v1:0",
    "messages": [{"role": "user", "content": [{"text": "A"}]}],
}


def has_valid_signature(call, root, credentials):
    names = re.search(r"SignedHeaders=([^,]+)", call.headers["authorization"])[1].split(";")
    request = AWSRequest(
        call.method, root + call.path, {name: call.headers[name] for name in names}, call.body
    )
    request.context["timestamp"] = call.headers["x-amz-date"]
    signer = SigV4Auth(credentials, "bedrock", "eu-west-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return "host" in names and call.headers["authorization"].endswith(f"Signature={signature}")


def test_a_gateway_with_aws_credentials_signs_for_its_clients(start_gateway, provider):
    own = {"AWS_ACCESS_KEY_ID": "AKIDOWN", "AWS_SECRET_ACCESS_KEY": "own secret", "AWS_SESSION_TOKEN": "t"}
    env = own | NO_METADATA | {"AWS_REGION": "eu-west-1"}
    gateway = start_gateway("--upstream", provider.url, "--upstream-key", "aws", env=env)
    replies = [bedrock(gateway.url, key).converse(**CONVERSE)["output"] for key in ("AKIDA", "AKIDB")]
    (call,) = provider.calls
    assert replies[0] == replies[1]
    assert has_valid_signature(call, provider.url, Credentials(*own.values()))
    assert call.headers["x-amz-security-token"] == "t"


def test_a_signature_that_the_gateway_cannot_verify_names_no_tenant(gateway, upstream):
    signed = {"authorization": "AWS4-HMAC-SHA256 Credential=AKIDA/2026/x/bedrock/aws4_request, Signature=1"}
    gateway.ask("A", key=None)
    replies = [gateway.ask("A", signed, key=None) for _ in range(2)]
    assert [cache_status(reply)["fwd"] for reply in replies] == ["bypass"] * 2


def token(owner, number, lifetime=3600):
    now = int(time.time())
    claims = {
        "iss": "https://sts.windows.net/t/",
        "oid": owner,
        "iat": now,
        "exp": now + lifetime,
        "uti": number,
    }
    payload = urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    return f"e30.{payload}.signature{number}"


def test_a_rotating_token_keeps_its_cache_once_the_upstream_has_verified_it(gateway, upstream):
    first, second, others, expired = token("ann", 1), token("ann", 2), token("bob", 3), token("ann", 4, -1)
    upstream.accepted = {first, second, others}
    assert [is_hit(gateway.ask("A", key=key)) for key in (first, second, others)] == [False, True, False]
    assert [gateway.ask("A", key=key).status_code for key in (token("ann", 5), expired)] == [401, 401]


def test_claims_count_for_nothing_where_the_upstream_takes_any_token(gateway, upstream):
    first, forged = token("ann", 6), token("ann", 7)
    assert [is_hit(gateway.ask("A", key=key)) for key in (first, forged, first)] == [False, False, True]


def test_an_offline_gateway_sends_nothing_and_shows_the_nearest_recording(start_gateway, provider):
    with start_gateway("--upstream", provider.url) as online:
        online.ask("What is the capital of France?")
    gateway = start_gateway("--upstream", provider.url, "--offline")
    assert is_hit(gateway.ask("What is the capital of France?"))
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sk-one")
    with pytest.raises(openai.APIStatusError, match=r"(?s)offline.*Spain.*France"):
        client.chat.completions.create(**chat_request("What is the capital of Spain?"))
    assert "France" not in gateway.ask("What is the capital of Spain?", key="sk-two").text
    assert gateway.client.get("/v1/files").status_code == 412
    assert len(provider.calls) == 1
