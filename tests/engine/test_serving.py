"""`rehit serve --model`, through the real SDK."""

import json
import shutil

import openai
import pytest

from rehit.core.entry import Layer, Selector
from rehit.engine import Engine
from rehit.engine.openai_api.upstream import EngineUpstream
from rehit.engine.options import EngineOptions
from rehit.stores.factory import open_store
from tests.engine.models import edit_json, save_model
from tests.support.gateway import Gateway, is_hit, wait_for

CHAT, FRESH = "/v1/chat/completions", {"cache-control": "no-cache"}
LETTERS = {str(token): 20 for token in range(64, 90)}  # a to z, so that the text reads back as its tokens


@pytest.fixture(scope="module")
def gateway(tiny, tmp_path_factory):
    Engine(tiny, pool_size="1MB").close()  # compiled once, for both processes
    with Gateway(tmp_path_factory.mktemp("gateway"), "--model", tiny, "--threads", 1) as running:
        yield running


@pytest.fixture
def client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sk-one", max_retries=0) as sdk:
        yield sdk


def chat(text, **fields):
    settings = {"model": "default", "max_tokens": 12, "seed": 1, "logit_bias": LETTERS}
    return settings | {"messages": [{"role": "user", "content": text}]} | fields


def test_a_repeat_is_a_hit_and_a_follow_up_reuses_the_turn(gateway, tiny):
    request = chat("A first question, of more than one page.")
    first, again = gateway.post(CHAT, request), gateway.post(CHAT, request)
    assert (is_hit(first), is_hit(again), again.content) == (False, True, first.content)
    reply = first.json()
    assert (reply["model"], reply["usage"]["completion_tokens"]) == (str(tiny), 12)
    request["messages"] += [reply["choices"][0]["message"], {"role": "user", "content": "And then?"}]
    for key, reused in (("sk-one", reply["usage"]["total_tokens"] - 1), ("sk-two", 0)):
        usage = gateway.post(CHAT, request, key=key).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == reused


def test_rehit_ttl_shortens_the_life_of_pages(gateway):
    gateway.post(CHAT, chat("x" * 70), {"rehit-ttl": "1h", "rehit-namespace": "brief"})
    with open_store(gateway.store) as store:
        pages = wait_for(lambda: list(store.scan(Selector(layer=Layer.KV, namespace="brief"))))
    assert all(3600 <= page.keep_until - page.created_at < 7200 for page in pages)


def test_a_stream_is_the_same_answer_and_is_stored(client, gateway):
    request = chat("Stream it", n=3, logprobs=True, top_logprobs=2)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    stored, fresh = gateway.post(CHAT, request), gateway.post(CHAT, request, FRESH)
    assert is_hit(stored)
    assert chunks[-1].usage.completion_tokens == 36
    texts = [choice["message"]["content"] for choice in fresh.json()["choices"]]
    assert [choice["message"]["content"] for choice in stored.json()["choices"]] == texts
    assert len(set(texts)) == 3
    for text, choice in zip(texts, stored.json()["choices"], strict=True):
        assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == text
        assert {len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]} == {2}


def test_a_stop_sequence_cuts_plain_and_streamed_text(client):
    whole = client.chat.completions.create(**chat("Stop")).choices[0].message.content
    request = chat("Stop", stop=[whole[5:8], "never"])
    choice = client.chat.completions.create(**request).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole.partition(whole[5:8])[0], "stop")
    stream = client.chat.completions.create(**request, stream=True, extra_headers=FRESH)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == choice.message.content


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_several_prompts_and_token_ids(client):
    request = {"model": "default", "n": 2, "seed": 3, "logit_bias": LETTERS, "logprobs": 1}
    reply = client.completions.create(prompt=["ab", "cde"], **request)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 64)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert "".join(reply.choices[3].logprobs.tokens) == reply.choices[3].text
    texts = ["", ""]
    for chunk in client.completions.create(prompt=[66, 67, 68], stream=True, **request):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in reply.choices[2:]]


def test_the_model_is_listed_and_answers_only_to_its_names(client, gateway, tiny):
    assert [(model.id, model.owned_by) for model in client.models.list()] == [(str(tiny), "rehit")]
    assert client.models.retrieve(tiny.name).id == str(tiny)
    assert client.chat.completions.create(**chat("Hi", model=tiny.name.upper())).model == str(tiny)
    assert gateway.client.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match=tiny.name):
        client.chat.completions.create(**chat("Hi", model="gpt-4o"))
    with pytest.raises(openai.NotFoundError, match="does not serve POST /v1/embeddings"):
        client.embeddings.create(model="default", input="Hi")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {"name": 'f"'}}]}, "tools[0] needs a name"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "'f', which is not in tools"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "no json_schema"),
        ({"response_format": {"type": "json_object", "schema": {"$ref": "#/absent"}}}, "cannot be enforced"),
        ({"chat_template_kwargs": {"messages": []}}, "may not set 'messages'"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"cache_salt": 7}, "cache_salt"),
        ({"prediction": {"content": 7}}, "prediction"),
        ({"mirostat": 2}, "'mirostat'"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n must be"),
        ({"seed": 1.5}, "seed"),
        ({"stop": 7}, "stop"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "role 'robot'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "x" * 2000}], "stream": True}, "too long"),
    ],
)
def test_what_cannot_be_honoured_gets_400_by_name(fields, message, gateway):
    response = gateway.post(CHAT, chat("Hi", **fields))
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_blending_is_asked_for_by_name_and_keyed_apart(gateway):
    def request(order, **fields):
        parts = [{"type": "text", "text": letter * 50} for letter in order]
        return chat("", messages=[{"role": "user", "content": parts}], **fields)

    gateway.post(CHAT, request("abq", blend=True))
    shuffled, exact = gateway.post(CHAT, request("baq", blend=0)), gateway.post(CHAT, request("baq"))
    assert shuffled.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 6 + 2 * 51
    assert not is_hit(exact)
    assert exact.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 6 + 51
    assert gateway.post(CHAT, request("baq", blend=1)).json()["choices"] == exact.json()["choices"]
    for bad in (request("a", blend=True), request("ab", blend=2), request("ab", blend="yes")):
        assert gateway.post(CHAT, bad).status_code == 400


def test_fields_that_ask_for_nothing_are_accepted(gateway):
    idle = {"tools": [], "response_format": {"type": "text"}, "user": "u", "stop": None, "store": False}
    idle |= {"tool_choice": "auto", "reasoning_effort": "low", "cache_prompt": True, "min_tokens": 0}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    plain, wordy = gateway.post(CHAT, chat("Hi")), gateway.post(CHAT, chat("", messages=parts, **idle))
    assert wordy.json()["choices"] == plain.json()["choices"]


def test_overload_gets_429_while_hits_go_on_and_hanging_up_frees_the_engine(tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=1_000_000)
    with Gateway(tmp_path, "--model", model, "--threads", 1, "--max-batch", 1, "--max-queue", 1) as gateway:
        gateway.post(CHAT, chat("Known"))
        running, queued = (
            gateway.client.stream(
                "POST", CHAT, json=chat(text, stream=True, max_tokens=None, ignore_eos=True)
            )
            for text in "ab"
        )
        with running, queued:
            refused = gateway.post(CHAT, chat("New"))
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert is_hit(gateway.post(CHAT, chat("Known")))
        wait_for(lambda: gateway.post(CHAT, chat("New")).status_code == 200)


def test_an_edited_document_retires_answers_and_a_missing_one_is_reported(tiny, tmp_path):
    path, text = tmp_path / "hours.txt", "We open at nine. " * 10
    path.write_text(text)
    with Gateway(tmp_path, "--model", tiny, "--threads", 1, "--context", path) as gateway:
        first = gateway.post(CHAT, chat("When?"))
        assert first.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
        assert is_hit(gateway.post(CHAT, chat("When?")))
        path.write_text(text.replace("nine", "noon"))
        assert not is_hit(gateway.post(CHAT, chat("When?")))
        path.unlink()
        missing = gateway.post(CHAT, chat("When?"))
        assert (missing.status_code, "hours.txt" in missing.text) == (503, True)
        path.write_text(text)
        assert gateway.post(CHAT, chat("When?")).content == first.content


async def test_answers_are_keyed_on_weights_template_and_formats(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")

    async def service(**options):
        with open_store("memory") as store:
            upstream = EngineUpstream(str(model), EngineOptions(pool_size="8MB", **options), store)
            await upstream.aclose()
        return upstream.service

    services = [await service(), await service(kv="int4"), await service(weights="int8")]
    assert await service(threads=1, max_batch=2) == services[0]
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    edit_json(model / "tokenizer_config.json", chat_template=f"Be brief. {template}")
    services.append(await service())
    save_model(model, seed=1)
    services.append(await service())
    assert len(set(services)) == 5
