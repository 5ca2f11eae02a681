import asyncio
import json
import subprocess
import sys
import warnings

import openai
import pydantic
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from langchain_core.language_models import FakeListChatModel, SimpleChatModel
from langchain_core.messages import HumanMessage
from langchain_core.outputs import Generation
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
from langgraph.graph.message import add_messages

import rehit
from rehit.integrations.langchain import RehitCache, RehitEmbeddings
from tests.support.provider import Scripted, chat_reply

pytestmark = pytest.mark.filterwarnings("error::rehit.CacheWarning")

with warnings.catch_warnings(action="ignore"):  # its other suites use marks of plugins that are off here
    from langchain_tests.integration_tests import cache as standard


class TestStandardSync(standard.SyncCacheTestSuite):
    @pytest.fixture
    def cache(self, store):
        return RehitCache(store)


class TestStandardAsync(standard.AsyncCacheTestSuite):
    @pytest.fixture
    async def cache(self, store):
        return RehitCache(store)


@pytest.fixture
def chat(store, provider):
    def build(**options):
        return ChatOpenAI(
            **{"model": "m", "api_key": "k", "base_url": provider.url + "/v1", "cache": RehitCache(store)}
            | options
        )

    return build


def test_a_new_model_object_in_a_new_process_hits(chat, provider, store, tmp_path):
    assert chat().invoke([HumanMessage("Hi", id="first")]).content == "answer 1"
    store.close()
    source = f"""if True:
        import httpx2, rehit, langchain_core.messages, langchain_openai, rehit.integrations.langchain as ours
        cache = ours.RehitCache(rehit.Cache({str(tmp_path / "store")!r}))
        model = langchain_openai.ChatOpenAI(
            model="m", api_key="k", base_url="{provider.url}/v1", cache=cache, http_client=httpx2.Client()
        )
        print(model.invoke([langchain_core.messages.HumanMessage("Hi", id="second")]).content)
    """
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "answer 1\n"


async def test_a_chat_run_twice_makes_no_calls_the_second_time(chat, provider):
    for _ in range(2):
        history = []
        for turn in "abc":
            history += [HumanMessage(turn)]
            history += [await chat().ainvoke(history)]
        assert history[-1].content == "answer 3"
    assert chat(temperature=0.5).invoke("a").content == "answer 4"


def test_tool_calls_are_kept_and_empty_answers_are_not(chat, provider):
    call = {"id": "x", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    provider.script += [Scripted(chat_reply("")), Scripted(chat_reply(None, tool_calls=[call]))]
    replies = [chat().invoke("Hi") for _ in range(3)]
    assert replies[1].tool_calls == replies[2].tool_calls != [] and len(provider.calls) == 2


def test_structured_output_comes_back_in_its_class_and_a_changed_schema_misses(chat, provider, monkeypatch):
    provider.answer = lambda request: json.dumps({"name": f"city {len(provider.calls)}"})
    for description, expected in (("A city", "city 1"), ("A city", "city 1"), ("A capital", "city 2")):
        field = pydantic.Field(description=description)
        city = pydantic.create_model("City", __module__=__name__, name=(str, field))
        monkeypatch.setitem(globals(), "City", city)
        assert chat().with_structured_output(city).invoke("Hi") == city(name=expected)


def test_a_token_callback_and_a_stream_both_give_the_full_text(chat, provider, store):
    class Tokens(BaseCallbackHandler):
        def on_llm_end(self, response, **_):
            ends.append(response.generations[0][0].text)

    ends, model = [], chat(streaming=True, callbacks=[Tokens()])
    assert [model.invoke("a").content for _ in range(2)] == ends == ["answer 1"] * 2

    def streamed(model):
        return "".join(chunk.content for chunk in model.stream("b"))

    assert [streamed(chat()), streamed(chat())] == ["answer 2", "answer 3"]  # LangChain asks no cache here
    client = store.wrap(openai.OpenAI(base_url=provider.url + "/v1", api_key="k"))
    wrapped = chat(cache=False, client=client.chat.completions, root_client=client)
    assert [streamed(wrapped), streamed(wrapped)] == ["answer 4"] * 2


async def test_accounts_and_services_stay_apart_wherever_a_model_gets_them(chat, provider, monkeypatch):
    def from_the_environment(path):
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url + path)
        return chat(base_url=None)

    def with_client(path, key):
        client = openai.OpenAI(base_url=provider.url + path, api_key=key)
        return chat(client=client.chat.completions, root_client=client)

    def models():
        yield from (chat(api_key=key) for key in "ab")
        yield from map(from_the_environment, ("/a/v1", "/b/v1"))
        yield from (with_client(*settings) for settings in (("/a/v1", "a"), ("/b/v1", "a"), ("/a/v1", "b")))

    answers = [model.invoke("Hi").text for model in models()]
    assert len(set(answers)) == 7 and [(await model.ainvoke("Hi")).text for model in models()] == answers


def test_a_completion_model_is_keyed_by_its_account_too(store, provider):
    settings = {"model": "m", "base_url": provider.url + "/v1", "cache": RehitCache(store)}
    assert [OpenAI(api_key=key, **settings).invoke("Hi")[-1] for key in "aba"] == list("121")


def test_one_question_twice_in_a_thread_leaves_both_answers(chat, provider):
    model, thread = chat(), []
    for _ in range(3):
        thread = add_messages(thread, [model.invoke("Hi")])
    assert [message.text for message in thread] == ["answer 1"] * 3


GREETING = "Hello"


class Greeter(SimpleChatModel):
    person: str
    calls: int = 0
    _llm_type = property(lambda _: "greeter")

    def _call(self, messages, stop=None, run_manager=None, **_):
        self.calls += 1
        return f"{GREETING} {self.person} {self.calls}"


def test_a_custom_models_code_and_settings_count_and_its_own_counter_does_not(store, monkeypatch):
    model = Greeter(person="Ann", cache=RehitCache(store))
    assert [model.invoke("Hi").text for _ in range(2)] == ["Hello Ann 1"] * 2
    model.person = "Bo"
    assert model.invoke("Hi").text == "Hello Bo 2"
    monkeypatch.setitem(globals(), "GREETING", "Hey")
    assert [model.invoke("Hi").text for _ in range(2)] == ["Hey Bo 3"] * 2
    monkeypatch.setenv("REHIT_DISABLE", "1")
    assert model.invoke("Hi").text == "Hey Bo 4"


def test_langchains_fake_model_hits(store):
    model = FakeListChatModel(responses=["a", "b", "c"], cache=RehitCache(store))
    assert [model.invoke(text).text for text in "xyxy"] == list("abab")


def test_a_setting_without_a_hash_ties_answers_to_the_object_unless_there_is_a_version(store):
    class Local(Greeter):
        session: object

    def ask_twice(**options):
        model = Local(person="Ann", session=object(), cache=RehitCache(store, **options))
        return model.invoke("Hi").text, model.invoke("Hi").text, model.calls

    with pytest.warns(rehit.CacheWarning, match="This Local holds.*version="):
        assert ask_twice() == ask_twice() == ("Hello Ann 1", "Hello Ann 1", 1)
    assert [ask_twice(version="1")[2] for _ in range(2)] == [1, 0]


def test_a_models_call_that_arrives_without_the_model_is_not_cached(chat, store):
    with pytest.warns(rehit.CacheWarning, match="only when that model calls it"):
        RehitCache(store).update("Hi", chat()._get_llm_string(), [Generation(text="a")])
    assert store.stats()["entries"] == 0


def test_an_address_is_never_part_of_a_key(store):
    cache, answer = RehitCache(store), [Generation(text="a")]
    cache.update("Hi", "[('client', <httpx2.Client object at 0x1f>)]", answer)
    assert cache.lookup("Hi", "[('client', <httpx2.Client object at 0x2f>)]") == answer
    with pytest.warns(rehit.CacheWarning, match="no stable key"):
        cache.update("Hi", "[('rewrite', <function <lambda> at 0x1f>)]", answer)
        assert cache.lookup("Hi", "[('rewrite', <function <lambda> at 0x1f>)]") is None


def test_clear_leaves_other_entries(store):
    store.memoize(abs)(-1), RehitCache(store).update("a", "m", [Generation(text="b")])
    RehitCache(store).clear()
    assert store.stats()["entries"] == 1


class Asymmetric(Embeddings):
    def __init__(self):
        self.seen = []

    def embed_documents(self, texts):
        self.seen += texts
        return [[len(text), 0.1] for text in texts]

    def embed_query(self, text):
        self.seen.append(f"query: {text}")
        return [len(text), 0.9]


async def test_queries_and_documents_have_entries_of_their_own(store):
    inner = Asymmetric()
    cached = RehitEmbeddings(inner, store, model="toy")
    assert (
        cached.embed_documents(["a", "bb"])
        == await cached.aembed_documents(["a", "bb"])
        == [[1, 0.1], [2, 0.1]]
    )
    assert await cached.aembed_query("a") == cached.embed_query("a") == [1, 0.9]
    assert inner.seen == ["a", "bb", "query: a"] and cached.embed_documents([]) == []


def test_a_model_is_named_by_its_settings_or_by_the_caller(store):
    for size in (4, 8, 4):
        inner = DeterministicFakeEmbedding(size=size)
        assert RehitEmbeddings(inner, store).embed_query("a") == inner.embed_query("a")
    assert store.stats()["hits"] == 1
    with pytest.raises(rehit.ConfigError, match="model="):
        RehitEmbeddings(Asymmetric(), store)


async def test_a_purge_stops_every_answer_that_was_under_way(store):
    cache, purged = RehitCache(store), asyncio.Event()
    missed = asyncio.Barrier(3)

    async def ask():
        assert await cache.alookup("question", "model") is None
        await missed.wait()
        await purged.wait()
        await cache.aupdate("question", "model", [Generation(text="old")])

    asking = asyncio.gather(ask(), ask())
    await missed.wait()
    store.purge(all=True)
    purged.set()
    await asking
    assert cache.lookup("question", "model") is None


def test_a_local_model_session_is_not_taken_for_an_http_client(store):
    with pytest.warns(rehit.CacheWarning, match="InferenceSession"):
        RehitCache(store).lookup("question", "[('model', <onnxruntime.InferenceSession object at 0x7f01>)]")


def test_embeddings_follow_their_service_account_and_present_settings(store, provider):
    def model(path="/v1", key="k"):
        client = openai.OpenAI(api_key=key, base_url=provider.url + path)
        return OpenAIEmbeddings(
            model="m", api_key="k", client=client.embeddings, check_embedding_ctx_length=False
        )

    for inner in (model(), model("/other/v1"), model(key="other"), model()):
        cached = RehitEmbeddings(inner, store)
        assert len(cached.embed_query("a")) == 8
    assert len(provider.calls) == 3
    inner.dimensions = 4
    assert len(cached.embed_query("a")) == 4


def test_a_models_name_does_not_stand_for_its_plain_settings(store):
    for size in (4, 8):
        assert (
            len(RehitEmbeddings(DeterministicFakeEmbedding(size=size), store, model="m").embed_query("a"))
            == size
        )


def test_a_folder_or_a_swapped_argument_is_not_taken_for_a_cache(store):
    for attempt in (lambda: RehitCache("folder"), lambda: RehitEmbeddings(store, Asymmetric(), model="m")):
        with pytest.raises(rehit.ConfigError, match=r"must be a rehit\.Cache"):
            attempt()
