import json

import pydantic
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_openai import ChatOpenAI
from langgraph.graph.message import add_messages

import rehit

MODELS = {
    "chat": lambda url, **options: ChatOpenAI(base_url=url + "/v1", **options),
    "responses": lambda url, **options: ChatOpenAI(base_url=url + "/v1", use_responses_api=True, **options),
    "anthropic": lambda url, **options: ChatAnthropic(base_url=url, max_tokens=9, **options),
}


@pytest.fixture(params=MODELS)
def model_of(request, provider):
    return lambda **options: MODELS[request.param](provider.url, **{"model": "m", "api_key": "k"} | options)


class Tokens(BaseCallbackHandler):
    def __init__(self):
        self.text = ""

    def on_llm_new_token(self, token, *, chunk=None, **_):
        self.text += chunk.text if chunk else token


async def test_streams_and_token_callbacks_give_the_full_text_from_one_call(cache, model_of, provider):
    original = model_of(streaming=True, cache=InMemoryCache())
    model = cache.wrap(original)
    for _ in range(2):
        tokens = Tokens()
        assert model.invoke("Hi", {"callbacks": [tokens]}).text == tokens.text == "answer 1"
        assert "".join(chunk.text for chunk in model.stream("Hi")) == "answer 1"
        assert "".join([chunk.text async for chunk in model.astream("Hi")]) == "answer 1"
    assert isinstance(model, type(original)) and original.invoke("Hi").text == "answer 2"


async def test_each_reply_is_a_message_of_its_own_in_a_thread(cache, model_of, provider):
    model = cache.wrap(cache.wrap(model_of()))
    replies = [model.invoke("Hi"), await model.ainvoke("Hi"), *(next(model.stream("Hi")) for _ in range(2))]
    thread = []
    for reply in replies:
        thread = add_messages(thread, [reply])
    assert len(thread) == 4 and len(provider.calls) == 1


def test_two_keys_stay_apart(cache, model_of):
    assert [cache.wrap(model_of(api_key=key)).invoke("Hi").text[-1] for key in "aba"] == list("121")


def test_tools_and_structured_output_work_on_either_side_of_wrap(cache, provider):
    class City(pydantic.BaseModel):
        name: str

    provider.answer = lambda request: json.dumps({"name": f"city {len(provider.calls)}"})
    model = MODELS["chat"](provider.url, model="m", api_key="k")
    for _ in range(2):
        assert cache.wrap(model).with_structured_output(City).invoke("Hi") == City(name="city 1")
    for bound in (cache.wrap(model.bind_tools([City])), cache.wrap(model).bind_tools([City])):
        assert "city 2" in bound.invoke("Hi").text
    with pytest.raises(rehit.ConfigError, match="cannot cache a RunnableSequence"):
        cache.wrap(model.with_structured_output(City))


class Local(BaseChatModel):
    """Reports its tokens by itself, and says something new each time."""

    word: str = "reply"
    temperature: float = 0.8
    calls: int = 0
    _llm_type = property(lambda _: "local")

    def _generate(self, messages, stop=None, run_manager=None, **_):
        self.calls += 1
        for token in (self.word, f" {self.calls}") if run_manager else ():
            run_manager.on_llm_new_token(token)
        call = {"name": "f", "args": {"a": 1}, "id": "x"}
        message = AIMessage(f"{self.word} {self.calls}", id="fixed", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, stop=None, **_):
        self.calls += 1
        for text in (self.word, f" {self.calls}"):
            yield ChatGenerationChunk(message=AIMessageChunk(text))


async def test_a_model_without_a_client_has_its_messages_and_chunks_stored(cache):
    model, ids = cache.wrap(Local()), set()
    for _ in range(2):
        tokens = Tokens()
        ids.add(model.invoke("a", {"callbacks": [tokens]}).id)
        assert tokens.text == (await model.ainvoke("a")).text == "reply 1"
        assert [chunk.text for chunk in model.stream("b")][:2] == ["reply", " 2"]
    assert "".join([chunk.text async for chunk in model.astream("b")]) == model.invoke("b").text == "reply 2"
    assert next(model.stream("a")).tool_calls == model.invoke("a").tool_calls != []
    assert (model.calls, len(ids), cache.wrap(Local()).invoke("b").text) == (2, 2, "reply 2")
    assert cache.wrap(Local(word="other")).invoke("b").text == "other 1"
    assert cache.wrap(Local(), namespace="other").invoke("b").text == "reply 1"


def test_such_a_model_gives_fresh_samples_and_stores_no_fragment(cache):
    sampling, model = cache.wrap(Local(temperature=1)), cache.wrap(Local())
    assert [sampling.invoke("a").text for _ in range(2)] == ["reply 1", "reply 2"]
    next(model.stream("a"))
    assert model.invoke("a").text == "reply 2"


def test_a_stream_that_calls_generate_is_one_call(cache):
    model = cache.wrap(GenericFakeChatModel(messages=iter(["one two", "three"])), service="fake")
    assert ["".join(chunk.text for chunk in model.stream("a")) for _ in range(2)] == ["one two"] * 2
    assert cache.stats()["misses"] == 1
