from types import SimpleNamespace

import openai
import pytest

import rehit
from tests.library.clients.conftest import asking, http


class Wrapper(http.BaseTransport):
    def __init__(self):
        self.inner = http.HTTPTransport()

    def handle_request(self, request):
        return self.inner.handle_request(request)


class Opaque(http.BaseTransport):
    def __init__(self):
        self.handle_request = http.HTTPTransport().handle_request


def with_a_changed_pool():
    transport = http.HTTPTransport()
    transport._pool = SimpleNamespace(handle_request=transport._pool.handle_request)
    return transport


@pytest.fixture
def fork(monkeypatch):
    return lambda: monkeypatch.setattr("rehit.library.clients.connections.os", SimpleNamespace(getpid=int))


@pytest.fixture
def socket_getter(cache, provider):
    def make(transport):
        client = cache.wrap(
            openai.OpenAI(
                base_url=provider.url,
                api_key="k",
                max_retries=0,
                http_client=http.Client(transport=transport),
            )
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


@pytest.mark.parametrize("transport", [http.HTTPTransport, Wrapper])
def test_a_client_that_was_used_before_it_was_wrapped_shares_no_socket(cache, provider, transport):
    """The earlier calls may have been those of a parent process, which nothing here could tell."""

    def socket_of(client):
        return client.models.with_raw_response.retrieve("m").http_response.extensions["network_stream"]

    client = openai.OpenAI(base_url=provider.url, api_key="k", http_client=http.Client(transport=transport()))
    parents, wrapped = socket_of(client), cache.wrap(client)
    assert socket_of(wrapped) is socket_of(wrapped) is not parents is socket_of(client)


def test_a_library_that_hides_its_transports_is_refused(cache, monkeypatch):
    client = openai.OpenAI(api_key="k")
    monkeypatch.delattr(http.Client, "_transport_for_url")
    with pytest.raises(rehit.ConfigError, match=f"does not work with {http.__name__} "):
        cache.wrap(client)


def test_a_later_major_version_is_refused(cache, monkeypatch):
    monkeypatch.setattr(http, "__version__", "7.0.0")
    with pytest.raises(rehit.ConfigError, match=rf"{http.__name__} 7\.0\.0"):
        cache.wrap(openai.OpenAI(api_key="k"))


def test_a_credential_that_a_subclass_adds_in_send_is_sent_and_keyed(cache, provider):
    def ask(key):
        class Keyed(http.Client):
            def send(self, request, **options):
                request.headers["x-team-key"] = key
                return super().send(request, **options)

        client = cache.wrap(openai.OpenAI(base_url=provider.url, api_key="k", http_client=Keyed()))
        return client.chat.completions.create(**asking()).choices[0].message.content

    assert list(map(ask, "aba")) == ["answer 1", "answer 2", "answer 1"]
    assert [call.headers["x-team-key"] for call in provider.calls] == ["a", "b"]


def test_only_the_sdks_own_http_library_is_needed(run_script, provider):
    source = """
        sys.modules[sys.argv[2]] = None
        import openai

        client = cache.wrap(openai.OpenAI(base_url=sys.argv[1], api_key="k"))
        print(client.chat.completions.create(model="m", messages=[{"role": "user", "content": "a"}]).model)
    """
    assert run_script(source, provider.url, {"httpx": "httpx2", "httpx2": "httpx"}[http.__name__]) == ["m"]


def test_two_unix_sockets_behind_one_url_are_two_services(cache, provider):
    class ToTheProvider(http.HTTPTransport):
        handle_request = staticmethod(http.HTTPTransport().handle_request)

    def ask(path):
        http_client = http.Client(transport=ToTheProvider(uds=path))
        client = cache.wrap(openai.OpenAI(base_url=provider.url, api_key="k", http_client=http_client))
        return client.chat.completions.create(**asking()).choices[0].message.content

    assert list(map(ask, "aba")) == ["answer 1", "answer 2", "answer 1"]
