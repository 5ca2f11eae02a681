from types import SimpleNamespace

import httpx2
import openai
import pytest

import rehit


class Wrapper(httpx2.BaseTransport):
    def __init__(self):
        self.inner = httpx2.HTTPTransport()

    def handle_request(self, request):
        return self.inner.handle_request(request)


class Opaque(httpx2.BaseTransport):
    def __init__(self):
        self.handle_request = httpx2.HTTPTransport().handle_request


def with_a_changed_pool():
    transport = httpx2.HTTPTransport()
    transport._pool = SimpleNamespace(handle_request=transport._pool.handle_request)
    return transport


@pytest.fixture
def fork(monkeypatch):
    return lambda: monkeypatch.setattr("rehit.library.clients.connections.os", SimpleNamespace(getpid=int))


@pytest.fixture
def socket_getter(cache, provider):
    def make(transport):
        http = httpx2.Client(transport=transport)
        client = cache.wrap(
            openai.OpenAI(base_url=provider.url, api_key="k", max_retries=0, http_client=http)
        )
        return lambda: client.models.with_raw_response.retrieve("m").http_response.extensions[
            "network_stream"
        ]

    return make


def test_a_transport_inside_another_gets_new_sockets_after_a_fork(socket_getter, fork):
    socket_of_a_call = socket_getter(Wrapper())
    parents = socket_of_a_call()
    fork()
    assert socket_of_a_call() is socket_of_a_call() is not parents


@pytest.mark.parametrize("transport", [Opaque, with_a_changed_pool])
def test_an_unknown_pool_works_until_a_fork_and_is_then_refused(socket_getter, fork, provider, transport):
    socket_of_a_call = socket_getter(transport())
    assert socket_of_a_call() is socket_of_a_call()
    fork()
    with pytest.raises((rehit.ConfigError, openai.APIConnectionError)) as raised:
        socket_of_a_call()
    assert "wrap the client in the child" in str(raised.value.__cause__ or raised.value)
    assert len(provider.calls) == 2


def test_an_httpx2_that_hides_its_transports_is_refused(cache, monkeypatch):
    client = openai.OpenAI(api_key="k")
    monkeypatch.delattr(httpx2.Client, "_transport_for_url")
    with pytest.raises(rehit.ConfigError, match="does not work with httpx2"):
        cache.wrap(client)
