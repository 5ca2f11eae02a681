import datetime
import gc
import hashlib
import hmac
import json
import re
import threading
from types import SimpleNamespace
from urllib.parse import quote

import anthropic
import boto3
import botocore.config
import botocore.credentials
import botocore.exceptions
import botocore.session
import ollama
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google import genai
from google.oauth2 import credentials as user_account
from google.oauth2 import service_account

import rehit
from rehit.library.fingerprint.sdk_adapter import describe_client
from tests.library.clients.conftest import asking
from tests.support.native_apis import FRAMES, frame
from tests.support.provider import Provider, Scripted, vector_of

CONVERSE = {"modelId": "us.amazon.nova:0", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
CLAUDE = asking() | {"max_tokens": 9}


def is_signed_with(call, secret):
    """Checks a SigV4 signature as AWS does, from what arrived."""
    scope, names, signature = re.search(
        r"Credential=\w+/(\S+), SignedHeaders=(\S+), Signature=(\w+)", call.headers["authorization"]
    ).groups()
    headers = "".join(f"{name}:{' '.join(call.headers[name].split())}\n" for name in names.split(";"))
    request = "\n".join(
        [call.method, quote(call.path), "", headers, names, hashlib.sha256(call.body).hexdigest()]
    )
    digest = hashlib.sha256(request.encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{call.headers['x-amz-date']}\n{scope}\n{digest}"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


@pytest.fixture(scope="module")
def aws():
    return boto3.Session(region_name="us-east-1", aws_access_key_id="UNUSED", aws_secret_access_key="unused")


@pytest.fixture
def bedrock(aws, provider):
    def build(key="AKIAONE", secret="one", service="bedrock-runtime"):
        config = botocore.config.Config(retries={"total_max_attempts": 1})
        keys = {"aws_access_key_id": key, "aws_secret_access_key": secret}
        return aws.client(service, endpoint_url=provider.url, config=config, **keys)

    return build


def said(client):
    return client.converse(**CONVERSE)["output"]["message"]["content"][0]["text"]


def streamed(client):
    events = client.converse_stream(**CONVERSE)["stream"]
    return (event["contentBlockDelta"]["delta"]["text"] for event in events if "contentBlockDelta" in event)


def test_boto3_converses_and_streams_from_one_signed_call(cache, bedrock, provider):
    original = bedrock()
    client = cache.wrap(cache.wrap(original), tags=["t"])
    assert "".join(streamed(client)) == "".join(streamed(client)) == said(cache.wrap(bedrock())) == "answer 1"
    assert is_signed_with(provider.calls[0], "one") and "x-account-secret" not in provider.calls[0].headers
    assert said(original) == "answer 2" and describe_client(client) == describe_client(original)
    assert cache.purge(tag="t", credential="AKIAONE") == 1


def test_boto3_invokes_a_model(cache, bedrock, provider):
    client = cache.wrap(bedrock())
    body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": asking()["messages"]}
    call = {"modelId": "anthropic.claude", "body": json.dumps(body)}
    first, second = (json.load(client.invoke_model(**call)["body"]) for _ in range(2))
    assert first == second and first["content"][0]["text"] == "answer 1"
    call["modelId"] = "anthropic.other"
    first, second = (list(client.invoke_model_with_response_stream(**call)["body"]) for _ in range(2))
    assert len(first) > 3 and len(second) > 3 and len(provider.calls) == 2


def test_aws_accounts_stay_apart_and_a_key_id_alone_opens_none(cache, bedrock):
    keys = [("AKIAONE", "one"), ("AKIATWO", "two"), ("AKIAONE", "wrong"), ("AKIAONE", "one")]
    assert [said(cache.wrap(bedrock(*pair)))[-1] for pair in keys] == list("1231")
    assert len({repr(describe_client(bedrock(*pair))) for pair in keys}) == 3


def test_renewed_aws_keys_keep_the_tenant_of_their_account(cache, provider):
    def ask(account_id, key):
        expiry = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)).isoformat()
        keys = {
            "access_key": key,
            "secret_key": key,
            "token": key,
            "expiry_time": expiry,
            "account_id": account_id,
        }
        session = botocore.session.Session()
        session._credentials = botocore.credentials.RefreshableCredentials.create_from_metadata(
            keys, lambda: keys, "container-role"
        )
        return said(
            cache.wrap(session.create_client("bedrock-runtime", "us-east-1", endpoint_url=provider.url))
        )

    assert [ask("1", "ASIAA"), ask("1", "ASIAB"), ask("2", "ASIAC")] == ["answer 1", "answer 1", "answer 2"]
    assert provider.calls[0].headers["x-amz-security-token"] == "ASIAA"
    assert is_signed_with(provider.calls[0], "ASIAA")


def test_boto3_streams_as_the_reply_arrives_and_raises_its_own_errors(cache, bedrock, provider):
    client, go_on = cache.wrap(bedrock()), threading.Event()
    piece = frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Hel"}})
    provider.script.append(
        Scripted([frame("messageStart", {"role": "assistant"}), piece, go_on], content_type=FRAMES)
    )
    pieces = streamed(client)
    assert next(pieces) == "Hel"
    go_on.set()
    with pytest.raises((botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError)):
        next(pieces)
    provider.script.append(
        Scripted({"message": "slow"}, 429, headers={"x-amzn-errortype": "ThrottlingException"})
    )
    with pytest.raises(client.exceptions.ThrottlingException):
        said(client)
    provider.close()
    with pytest.raises((botocore.exceptions.ConnectionError, botocore.exceptions.ConnectionClosedError)):
        said(client)


def test_a_forked_childs_boto3_client_has_sockets_of_its_own(cache, bedrock, monkeypatch):
    session = cache.wrap(bedrock())._endpoint.http_session
    for pid in (1, 2):
        monkeypatch.setattr("rehit.library.clients.botocore_adapter.os", SimpleNamespace(getpid=pid.__int__))
        session.send(botocore.awsrequest.AWSRequest("GET", session.wrapping.base_url).prepare())
    pools = [
        own._manager.connection_from_url(session.wrapping.base_url) for own in session._by_process.values()
    ]
    assert [pool.num_connections for pool in pools] == [1, 1] and not session.original._manager.pools


def test_another_aws_service_is_refused_by_name(cache, bedrock):
    with pytest.raises(rehit.ConfigError, match="'sts'"):
        cache.wrap(bedrock(service="sts"))


async def test_claude_on_bedrock(cache, provider):
    settings = {"aws_region": "us-east-1", "base_url": provider.url, "max_retries": 0}
    settings |= {"aws_access_key": "AKIAONE", "aws_secret_key": "one"}
    client = cache.wrap(anthropic.AnthropicBedrock(**settings))
    # The SDK signs this header, and the cache takes it off.
    assert client.messages.create(**CLAUDE, extra_headers={"rehit-tags": "t"}).content[0].text == "answer 1"
    assert is_signed_with(provider.calls[0], "one") and "rehit-tags" not in provider.calls[0].headers
    async with cache.wrap(anthropic.AsyncAnthropicBedrock(**settings)) as awaited:
        assert (await awaited.messages.create(**CLAUDE)).content[0].text == "answer 1"
        for _ in range(2):
            async with awaited.messages.stream(**CLAUDE | {"model": "other"}) as stream:
                assert await stream.get_final_text() == "answer 2"
    other = client.with_options(aws_access_key="AKIATWO", aws_secret_key="two")
    with pytest.warns(rehit.CacheWarning, match="signed request was not cached"):
        assert other.messages.create(**CLAUDE).content[0].text == "answer 3"
    assert is_signed_with(provider.calls[2], "two")


@pytest.fixture
def token_url():
    """A token endpoint on loopback that gives a new token each time."""
    with Provider() as server:
        server.script += [Scripted({"access_token": f"token-{n}", "expires_in": 3600}) for n in range(20)]
        yield server.url


def user(token_url, refresh_token="one"):
    return user_account.Credentials(
        None, refresh_token, token_uri=token_url, client_id="c", client_secret="s"
    )


def gemini(provider, **settings):
    return genai.Client(http_options={"base_url": provider.url}, **settings or {"api_key": "k"})


def generated(client):
    return client.models.generate_content(model="gemini", contents="Hi").text


async def test_google_genai_is_cached_sync_async_and_streamed(cache, provider):
    client, call = cache.wrap(gemini(provider)), {"model": "gemini", "contents": "Hi"}
    gc.collect()  # the SDK closes a client when it is collected
    assert "".join(chunk.text for chunk in client.models.generate_content_stream(**call)) == "answer 1"
    assert generated(client) == (await client.aio.models.generate_content(**call)).text == "answer 1"
    for _ in range(2):
        stream = await client.aio.models.generate_content_stream(**call | {"contents": "Other"})
        assert "".join([chunk.text async for chunk in stream]) == "answer 2"
        assert client.chats.create(model="gemini").send_message("Chat").text == "answer 3"
    assert generated(cache.wrap(gemini(provider, api_key="other"))) == "answer 4"
    await client.aio.aclose()


def test_the_original_genai_client_stays_uncached_and_outlives_its_copy(cache, provider):
    original = gemini(provider)
    assert generated(cache.wrap(original)) == generated(cache.wrap(cache.wrap(original))) == "answer 1"
    assert describe_client(cache.wrap(original)) == describe_client(original)
    gc.collect()
    assert generated(original) == "answer 2"


def test_genai_options_that_only_aiohttp_reads_are_refused(cache):
    with pytest.raises(rehit.ConfigError, match="aiohttp"):
        cache.wrap(genai.Client(api_key="k", http_options={"async_client_args": {"ssl": False}}))


def test_a_rotating_google_token_keeps_its_accounts_tenant(cache, provider, token_url):
    def robot(key):
        pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        info = {"client_email": "robot@example.com", "private_key": pem.decode(), "token_uri": token_url}
        return service_account.Credentials.from_service_account_info(info, scopes=["scope"])

    def ask(credentials):
        client = gemini(provider, vertexai=True, project="p", location="l", credentials=credentials)
        return generated(cache.wrap(client))[-1]

    real, forged = (rsa.generate_private_key(65537, 2048) for _ in range(2))
    accounts = [
        user(token_url),
        user(token_url, "two"),
        robot(real),
        robot(forged),
        user(token_url),
        robot(real),
    ]
    bare_tokens = map(user_account.Credentials, "aba")
    assert list(map(ask, (*accounts, *bare_tokens))) == list("123413565")
    assert [call.headers["authorization"] for call in provider.calls[:2]] == [
        "Bearer token-0",
        "Bearer token-1",
    ]


async def test_claude_on_vertex(cache, provider, token_url):
    settings = {"region": "r", "project_id": "p", "base_url": provider.url + "/v1"}
    client = cache.wrap(anthropic.AnthropicVertex(credentials=user(token_url), **settings))
    before = describe_client(client)
    assert (
        client.messages.create(**CLAUDE).content[0].text == "answer 1" and describe_client(client) == before
    )
    async with cache.wrap(anthropic.AsyncAnthropicVertex(credentials=user(token_url), **settings)) as awaited:
        assert (await awaited.messages.create(**CLAUDE)).content[0].text == "answer 1"
        for _ in range(2):
            async with awaited.messages.stream(**CLAUDE | {"model": "other"}) as stream:
                assert await stream.get_final_text() == "answer 2"
    other = client.with_options(credentials=user(token_url, "two"))
    assert other.messages.create(**CLAUDE).content[0].text == "answer 3" and describe_client(other) != before


async def test_ollama_is_cached_sync_async_and_streamed(cache, provider):
    original = ollama.Client(provider.url)
    client, awaited = cache.wrap(original), cache.wrap(ollama.AsyncClient(provider.url))
    assert "".join(part.message.content for part in client.chat(**asking(), stream=True)) == "answer 1"
    assert (
        client.chat(**asking()).message.content
        == (await awaited.chat(**asking())).message.content
        == "answer 1"
    )
    for _ in range(2):
        assert (
            "".join([part.response async for part in await awaited.generate("m", "Hi", stream=True)])
            == "answer 2"
        )
    client.embed("e", "A")
    assert client.embed("e", ["A", "B"]).embeddings == [vector_of("A"), vector_of("B")]
    assert (
        provider.calls[-1].json["input"] == ["B"] and original.chat(**asking()).message.content == "answer 5"
    )
    assert (
        describe_client(client) == describe_client(original) != describe_client(ollama.Client("127.0.0.1:9"))
    )
    await awaited.close()
