import asyncio
import gc
import gzip
import inspect
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest

import rehit
from tests.library.clients.conftest import asking, http
from tests.support.gateway import cache_status, is_hit, text_of, wait_for
from tests.support.provider import Scripted, chat_chunk, chat_ending, chat_reply, event, streamed, vector_of


class Sdk:
    """Drives sync and async clients alike. The async ones run on one loop in a thread of its own."""

    def __init__(self, cache, url, is_async):
        self.cache, self.url, self.is_async = cache, url, is_async
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.clients = []
        self.openai = self.wrap_openai()

    def wrap_openai(self, key="sk-one", path="/v1", http_client=None, **options):
        kind = openai.AsyncOpenAI if self.is_async else openai.OpenAI
        client = kind(base_url=self.url + path, api_key=key, max_retries=0, http_client=http_client)
        self.clients.append(self.cache.wrap(client, **options))
        return self.clients[-1]

    def wrap_anthropic(self):
        kind = anthropic.AsyncAnthropic if self.is_async else anthropic.Anthropic
        self.clients.append(self.cache.wrap(kind(base_url=self.url, api_key="sk-one", max_retries=0)))
        return self.clients[-1]

    def done(self, value):
        async def wait():
            return await value

        return (
            asyncio.run_coroutine_threadsafe(wait(), self.loop).result()
            if inspect.isawaitable(value)
            else value
        )

    def events(self, stream):
        stream = self.done(stream)
        iterator = aiter(stream) if self.is_async else iter(stream)
        while (item := self.done((anext if self.is_async else next)(iterator, None))) is not None:
            yield item

    def final(self, manager, getter):
        async def finish():
            async with manager as stream:
                return await getattr(stream, getter)()

        if self.is_async:
            return self.done(finish())
        with manager as stream:
            return getattr(stream, getter)()

    def ask(self, text="Hi", client=None, headers=None, **fields):
        create = (client or self.openai).chat.completions.create
        return self.done(create(**asking(text) | fields, extra_headers=headers)).choices[0].message.content

    def pieces(self, text="Hi"):
        for chunk in self.events(self.openai.chat.completions.create(**asking(text), stream=True)):
            if chunk.choices and chunk.choices[0].delta.content:
                yield chunk.choices[0].delta.content

    def close(self):
        for client in self.clients:
            self.done(client.close())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()


@pytest.fixture(params=["sync", "async"])
def sdk(request, cache, provider):
    driver = Sdk(cache, provider.url, request.param == "async")
    yield driver
    driver.close()


def test_a_hit_comes_back_in_the_sdks_own_types(sdk, provider):
    first, second = (
        sdk.done(sdk.openai.chat.completions.with_raw_response.create(**asking())) for _ in range(2)
    )
    assert (is_hit(first), is_hit(second), len(provider.calls)) == (False, True, 1)
    assert type(second.parse()) is openai.types.chat.ChatCompletion and second.parse() == first.parse()
    assert type(sdk.openai) is (openai.AsyncOpenAI if sdk.is_async else openai.OpenAI)
    assert sdk.cache.stats()["tokens_saved"] == 15


def test_whatever_changes_the_answer_changes_the_key(sdk, provider):
    provider.answer = lambda request: json.dumps({"a": str(len(provider.calls))})  # it fits both schemas

    def picture(data):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"data:,{data}"}}]}]

    def schema(*names):
        body = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
        return {"type": "json_schema", "json_schema": {"name": "s", "schema": body}}

    variants = [
        {},
        {"model": "other"},
        {"user": "someone"},
        *({"tools": [{"type": "function", "function": {"name": "f", "description": text}}]} for text in "ab"),
        *({"messages": picture(colour)} for colour in ("red", "blue")),
        *({"reasoning_effort": effort} for effort in ("low", "high")),
        *({"extra_body": {"foo": number}} for number in (1, 2)),
        *({"response_format": schema(*names)} for names in ("ab", "ba")),
        {"client": sdk.wrap_openai(key="sk-two")},
        {"client": sdk.wrap_openai(path="/other/v1")},
        {"client": sdk.openai.with_options(base_url=sdk.url + "/third/v1")},
        {"client": sdk.wrap_openai(namespace="v2")},
    ]
    answers = [sdk.ask(**variant) for variant in variants]
    assert len(set(answers)) == len(variants) and answers == [sdk.ask(**variant) for variant in variants]
    assert sdk.ask(headers={"traceparent": "00-1-2-01"}, timeout=99) == answers[0]


@pytest.mark.parametrize("stream_first", [True, False])
def test_plain_and_streamed_calls_share_an_answer_in_every_api(sdk, provider, stream_first):
    claude, chat, responses = sdk.wrap_anthropic(), sdk.openai.chat.completions, sdk.openai.responses
    apis = [
        (chat, asking(), "get_final_completion", lambda reply: reply.choices[0].message.content),
        (responses, {"model": "m", "input": "Hi"}, "get_final_response", lambda reply: reply.output_text),
        (
            claude.messages,
            asking() | {"max_tokens": 9},
            "get_final_message",
            lambda reply: reply.content[0].text,
        ),
    ]
    for number, (api, fields, getter, text) in enumerate(apis, start=1):
        usage = {"stream_options": {"include_usage": True}} if api is chat else {}
        for is_stream in (stream_first, not stream_first, stream_first):
            reply = (
                sdk.final(api.stream(**fields, **usage), getter)
                if is_stream
                else sdk.done(api.create(**fields))
            )
            assert text(reply) == f"answer {number}"
    assert len(provider.calls) == 3


def test_anthropics_system_prompt_and_beta_header_count(sdk):
    create = sdk.wrap_anthropic().messages.create
    variants = [
        {"system": "Be brief"},
        {"system": "Be formal"},
        {},
        {"extra_headers": {"anthropic-beta": "x"}},
    ]
    texts = [
        sdk.done(create(**asking(), max_tokens=9, **variant)).content[0].text for variant in variants * 2
    ]
    assert len(set(texts)) == 4 and texts[:4] == texts[4:]


def test_a_stream_is_relayed_as_it_arrives_with_split_characters_intact(sdk, provider):
    go_on, accent = threading.Event(), chat_chunk({"content": "é"})
    split = accent.index("é".encode()) + 1
    first = chat_chunk({"role": "assistant", "content": "caf"})
    provider.script.append(streamed([first, go_on, accent[:split], 0.01, accent[split:], *chat_ending()]))
    pieces = sdk.pieces()
    assert next(pieces) == "caf"
    go_on.set()
    assert list(pieces) == ["é"] and "".join(sdk.pieces()) == "café" and len(provider.calls) == 1


@pytest.mark.parametrize("ending", [{"drop": True}, {}, {"error": True}], ids=["dropped", "cut", "error"])
def test_a_broken_stream_fails_visibly_and_is_not_stored(sdk, provider, ending):
    error = [event({"error": {"message": "overloaded"}})] * ("error" in ending)
    provider.script.append(streamed([chat_chunk({"content": "Hel"}), 0.01, *error], drop="drop" in ending))
    pieces = sdk.pieces()
    assert next(pieces) == "Hel"
    with pytest.raises((openai.APIError, http.TransportError)):
        next(pieces)
    assert "".join(sdk.pieces()) == "answer 2"


def test_a_caller_who_leaves_midway_leaves_no_fragment(sdk, provider):
    go_on = threading.Event()
    provider.script.append(
        streamed([chat_chunk({"content": "Hel"}), go_on, chat_chunk({"content": "lo"}), 600])
    )
    stream = sdk.done(sdk.openai.chat.completions.create(**asking(), stream=True))
    next(sdk.events(stream)), sdk.done(stream.close())
    assert "".join(sdk.pieces()) == "answer 2"
    go_on.set()
    wait_for(lambda: provider.abandoned)


def test_tool_calls_survive(sdk, provider):
    calls = [
        {"id": id, "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}} for id in "xy"
    ]
    provider.script.append(Scripted(chat_reply(None, finish_reason="tool_calls", tool_calls=calls)))
    tools = [{"type": "function", "function": {"name": "f"}}]
    sdk.ask(tools=tools)
    message = (
        sdk.final(sdk.openai.chat.completions.stream(**asking(), tools=tools), "get_final_completion")
        .choices[0]
        .message
    )
    assert [(call.id, call.function.arguments) for call in message.tool_calls] == [
        (id, '{"a": 1}') for id in "xy"
    ]
    assert len(provider.calls) == 1


def test_errors_pass_through_and_are_not_stored(sdk, provider):
    provider.script += [
        Scripted({"error": {"message": "slow down"}}, 429, headers={"retry-after": "7"}),
        Scripted({"error": {"message": "broken"}}, 502),
        Scripted({**chat_reply(""), "choices": []}),
    ]
    with pytest.raises(openai.RateLimitError) as limited:
        sdk.ask()
    with pytest.raises(openai.InternalServerError, match="broken"):
        sdk.ask()
    with pytest.raises(IndexError):
        sdk.ask()
    assert limited.value.response.headers["retry-after"] == "7" and sdk.ask() == sdk.ask() == "answer 4"
    assert sdk.ask(headers={"cache-control": "no-cache"}) == sdk.ask() == "answer 5"


def test_the_sdks_own_timeout_and_connection_errors_are_raised(sdk, provider):
    sdk.ask("stored")
    provider.gate = threading.Event()
    with pytest.raises(openai.APITimeoutError):
        sdk.ask(timeout=0.05)
    provider.close()
    with pytest.raises(openai.APIConnectionError):
        sdk.ask()
    assert sdk.ask("stored") == "answer 1"


def test_only_missing_embeddings_go_upstream(sdk, provider):
    def embed(inputs, **fields):
        return sdk.done(sdk.openai.embeddings.create(model="e", input=inputs, **fields)).data

    embed("B")
    rows = embed(["A", "B", "C", "A"])
    assert provider.calls[1].json["input"] == ["A", "C"]
    assert [(row.index, row.embedding) for row in rows] == list(enumerate(map(vector_of, "ABCA")))
    assert embed("A", encoding_format="float")[0].embedding == vector_of("A") and len(provider.calls) == 2
    assert len(embed("A", dimensions=4)[0].embedding) == 4
    assert (len(embed([1, 2, 3])), len(embed([[1], [2], [3]]))) == (1, 3)


def test_a_transcription_is_keyed_on_its_sound(sdk, provider):
    provider.script += [Scripted({"text": text}) for text in ("one", "two")]
    create = sdk.openai.audio.transcriptions.create
    texts = [sdk.done(create(model="w", file=("a.wav", sound))).text for sound in (b"1", b"2", b"1")]
    assert texts == ["one", "two", "one"]


def test_equal_calls_at_once_make_one_and_samples_stay_apart(sdk, provider):
    provider.gate = threading.Event()
    with ThreadPoolExecutor(12) as pool:
        answers = [
            pool.submit(sdk.ask, headers={"rehit-sample": str(1 + number % 3)}) for number in range(12)
        ]
        wait_for(lambda: len(provider.calls) == 3)
        provider.gate.set()
    assert len({answer.result() for answer in answers}) == len(provider.calls) == 3
    assert not any(name.lower().startswith("rehit") for call in provider.calls for name in call.headers)


def test_a_waiter_makes_its_own_call_when_the_first_callers_times_out(sdk, provider):
    provider.script.append(Scripted(gate=threading.Event()))
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(sdk.ask, timeout=0.5)
        wait_for(lambda: provider.calls)
        assert pool.submit(sdk.ask).result() == "answer 2"
    assert isinstance(first.exception(), openai.APITimeoutError)


def test_other_routes_and_the_clients_own_settings_are_left_alone(sdk, provider):
    kind = http.AsyncClient if sdk.is_async else http.Client
    client = sdk.wrap_openai(http_client=kind(headers={"x-team": "search"}), tags=["t"], ttl="1h")
    gc.collect()
    provider.script.append(Scripted(gzip.compress(json.dumps(chat_reply("zipped")).encode())))
    provider.script[0].headers["content-encoding"] = "gzip"
    assert sdk.ask(client=client) == sdk.ask(client=sdk.cache.wrap(client)) == "zipped"
    sdk.done(client.models.retrieve("m")), sdk.done(client.models.retrieve("m"))
    assert [call.headers["x-team"] for call in provider.calls] == ["search"] * 3
    assert sdk.cache.purge(tag="t") == 1 and sdk.ask(client=sdk.cache.wrap(client)) == "answer 4"


def test_a_retry_of_a_memoised_function_gets_a_new_answer(cache, provider):
    client = cache.wrap(openai.OpenAI(base_url=provider.url + "/v1", api_key="sk-one"))

    @cache.memoize(validate=lambda text: text == "answer 2", retries=1)
    def generate(spec):
        return client.chat.completions.create(**asking(spec)).choices[0].message.content

    assert generate.batch(["a", "a"]) == ["answer 2"] * 2 and len(provider.calls) == 2


def test_a_memoised_function_can_return_the_sdks_types(cache, provider):
    client = openai.OpenAI(base_url=provider.url + "/v1", api_key="sk-one")
    claude = anthropic.Anthropic(base_url=provider.url, api_key="sk-one")

    @cache.memoize
    def ask() -> tuple[
        openai.types.chat.ChatCompletion, openai.types.responses.Response, anthropic.types.Message
    ]:
        chat, response = (
            client.chat.completions.create(**asking()),
            client.responses.create(model="m", input="Hi"),
        )
        return chat, response, claude.messages.create(**asking(), max_tokens=9)

    first, second = ask(), ask()
    assert first == second and second[1].output_text == "answer 2" and len(provider.calls) == 3


async def test_a_sync_call_does_not_wait_for_an_async_one_that_it_blocks(cache, provider):
    settings = {"base_url": provider.url, "api_key": "k", "timeout": 60, "max_retries": 0}
    provider.script.append(streamed([chat_chunk({"content": "Hel"}), threading.Event()]))
    client = cache.wrap(openai.AsyncOpenAI(**settings))
    async with client, await client.chat.completions.create(**asking(), stream=True):
        create = cache.wrap(openai.OpenAI(**settings)).chat.completions.create
        assert [create(**asking()).choices[0].message.content for _ in range(2)] == ["answer 2"] * 2


def test_one_cache_and_client_serve_successive_event_loops(cache, provider):
    client = cache.wrap(openai.AsyncOpenAI(base_url=provider.url + "/v1", api_key="sk-one"))

    async def ask(text):
        return (await client.chat.completions.create(**asking(text))).choices[0].message.content

    assert [asyncio.run(ask(text)) for text in "aab"] == ["answer 1", "answer 1", "answer 2"]


@pytest.mark.parametrize("path", ["/v1", "/api/v1", "/v1beta/openai"])
def test_the_library_and_a_gateway_hit_each_others_entries(cache, provider, start_gateway, path):
    gateway = start_gateway("--upstream", provider.url + path)
    client = cache.wrap(openai.OpenAI(base_url=provider.url + path, api_key="sk-one"))
    client.chat.completions.create(**asking("from the library"))
    route = "/v1/chat/completions" if path.endswith("/v1") else "/chat/completions"
    assert text_of(gateway.post(route, asking("from the library"))) == "answer 1"
    key = cache_status(gateway.post(route, asking("from the gateway")))["key"]
    wait_for(lambda: cache._store.get(key))
    assert (
        client.chat.completions.create(**asking("from the gateway")).choices[0].message.content == "answer 2"
    )
    assert provider.calls[0].path == f"{path}/chat/completions"


def test_a_parsed_answer_a_stream_and_a_forked_childs_call_outlive_a_hard_exit(run_script, provider):
    source = """
        import openai, pydantic

        class City(pydantic.BaseModel):
            name: str

        chat = cache.wrap(openai.OpenAI(base_url=sys.argv[1], api_key="sk-one")).chat.completions
        def asking(text):
            return {"model": "m", "messages": [{"role": "user", "content": text}]}

        city = chat.parse(**asking("a"), response_format=City).choices[0].message.parsed
        if os.fork() == 0:
            chat.parse(**asking("a"), response_format=City)
            chat.create(**asking("child"))
            os._exit(0)
        assert os.wait()[1] == 0
        print(type(city) is City, city.name, flush=True)
        list(chat.create(**asking("b"), stream=True))
        if sys.argv[2] == "hard":
            os._exit(0)
    """
    provider.answer = lambda request: json.dumps({"name": f"city-{len(provider.calls)}"})
    for way in ("hard", "soft"):
        assert run_script(source, provider.url + "/v1", way) == ["True", "city-1"]
    assert len(provider.calls) == 3


def test_a_forked_child_shares_no_socket_with_its_parent(cache, provider, monkeypatch):
    client = cache.wrap(openai.OpenAI(base_url=provider.url, api_key="k"))

    def socket_of_a_call():
        return client.models.with_raw_response.retrieve("m").http_response.extensions["network_stream"]

    parents = socket_of_a_call()
    assert socket_of_a_call() is parents
    monkeypatch.setattr("rehit.library.clients.connections.os", SimpleNamespace(getpid=lambda: 0))
    assert socket_of_a_call() is socket_of_a_call() is not parents


def test_semantic_matching_is_an_option(provider):
    def embed(texts):
        return [[1.0, 0.0] if "password" in text else [0.0, 1.0] for text in texts]

    with rehit.Cache("memory", semantic=True, similarity=0.9, embedder=embed, audit_rate=0) as cache:
        create = cache.wrap(
            openai.OpenAI(base_url=provider.url, api_key="k")
        ).chat.completions.with_raw_response.create
        questions = (
            "How do I reset my password?",
            "What is the way to get a password reset?",
            "Where is my card?",
        )
        details = [cache_status(create(**asking(question)))["detail"] for question in questions]
    assert details[1] == "semantic" and len(provider.calls) == 2


def test_a_closed_cache_leaves_no_thread(provider):
    before = set(threading.enumerate())
    with rehit.Cache("memory") as cache:
        cache.wrap(openai.OpenAI(base_url=provider.url, api_key="k")).chat.completions.create(**asking())
    wait_for(lambda: not [thread for thread in set(threading.enumerate()) - before if "rehit" in thread.name])


def test_what_cannot_be_cached_is_refused_by_name(cache):
    client = openai.OpenAI(api_key="k")
    refused = {
        "the class openai.OpenAI": openai.OpenAI,
        r"a openai\.resources\S+Chat": client.chat,
        "str": "k",
    }
    for name, value in refused.items():
        with pytest.raises(rehit.ConfigError, match=f"cannot cache .*{name}"):
            cache.wrap(value)


def test_rehit_disable_sends_every_call_straight_through(sdk, provider, monkeypatch):
    assert sdk.ask() == "answer 1"
    monkeypatch.setenv("REHIT_DISABLE", "1")
    assert (
        sdk.ask(headers={"rehit-tags": "t"}) == "answer 2" and "rehit-tags" not in provider.calls[1].headers
    )
    monkeypatch.delenv("REHIT_DISABLE")
    assert sdk.ask() == "answer 1"


def test_a_program_that_never_closes_its_cache_stops_the_pipeline_at_exit(provider, tmp_path):
    source = """
import atexit, sys, threading
atexit.register(lambda: print(any(thread.name == "rehit-pipeline" for thread in threading.enumerate())))
import openai, rehit
client = rehit.Cache(sys.argv[2]).wrap(openai.OpenAI(base_url=sys.argv[1], api_key="k"))
client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
"""
    command = [sys.executable, "-c", source, provider.url, tmp_path]
    assert subprocess.check_output(command, text=True) == "False\n"
