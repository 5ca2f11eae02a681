import time

import anthropic
import httpx2
import openai
import pytest

import rehit
from rehit.library.fingerprint.sdk_adapter import describe_client

AZURE = {"api_version": "1", "azure_endpoint": "http://127.0.0.1:9"}


def renamed(client, name):
    """The client as a later SDK might build it."""
    vars(client)["_new_name"] = vars(client).pop(name)
    return client


@pytest.mark.parametrize(
    "client_of",
    [
        lambda key: renamed(openai.OpenAI(api_key=key), "api_key"),
        lambda key: renamed(openai.OpenAI(api_key=lambda: key), "_api_key_provider"),
        lambda key: renamed(openai.OpenAI(api_key="k", default_headers={"x-key": key}), "_custom_headers"),
        lambda key: renamed(anthropic.Anthropic(auth_token=key), "auth_token"),
        lambda key: openai.AzureOpenAI(azure_ad_token_provider=lambda: key, **AZURE),
        lambda key: openai.OpenAI(api_key="k", http_client=httpx2.Client(headers={"x-key": key})),
    ],
)
def test_a_credential_counts_wherever_the_client_keeps_it(cache, client_of):
    first, other, again = map(cache.memoize(lambda client: time.time_ns()), map(client_of, "aba"))
    assert first == again != other


def test_a_credential_without_a_hash_ties_results_to_the_client_object(cache):
    one, two = (openai.OpenAI(api_key="k", http_client=httpx2.Client(auth=(user, "p"))) for user in "ab")
    with pytest.warns(rehit.CacheWarning, match="only with this client object"):
        first, other, again = map(cache.memoize(lambda client: time.time_ns()), (one, two, one))
    assert first == again != other


@pytest.mark.parametrize(
    "make",
    [
        lambda: openai.OpenAI(api_key="k"),
        lambda: openai.AsyncOpenAI(api_key="k"),
        lambda: openai.AzureOpenAI(api_key="k", **AZURE),
        lambda: anthropic.Anthropic(api_key="k"),
        lambda: anthropic.AsyncAnthropic(api_key="k"),
        lambda: anthropic.AnthropicVertex(region="r", project_id="p", access_token="t"),
        lambda: anthropic.AnthropicBedrock(aws_access_key="a", aws_secret_key="s", aws_region="us-east-1"),
    ],
)
def test_every_attribute_of_an_ordinary_client_is_known(make):
    """An unknown attribute changes the key. If an SDK adds a harmless one, list it in the adapter."""
    client = make()
    assert client.beta and client.default_headers  # the SDK adds attributes on first use
    assert [part for part in describe_client(client)[1] if not isinstance(part, str)] == []


def test_routes_that_hide_their_client_are_refused(cache):
    routes = openai.OpenAI(api_key="k", base_url="http://127.0.0.1:9/").embeddings
    assert "http://127.0.0.1:9/" in str(describe_client(routes))
    with pytest.raises(rehit.InputError, match="base URL"):
        cache.memoize(bool)(renamed(routes, "_client"))


def test_using_or_wrapping_a_client_keeps_its_key(cache, provider):
    client = anthropic.Anthropic(base_url=provider.url, api_key="k")
    before = describe_client(client)
    client.messages.create(model="m", max_tokens=5, messages=[{"role": "user", "content": "Hi"}])
    assert describe_client(client) == describe_client(cache.wrap(client)) == before
