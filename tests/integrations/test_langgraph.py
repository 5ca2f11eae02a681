import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import CachePolicy, Send

import rehit
from rehit.integrations.langgraph import RehitNodeCache

pytestmark = pytest.mark.filterwarnings("error::rehit.CacheWarning")


class State(TypedDict):
    number: int


def graph_of(node, store, state=State, policy=None, then=None, **options):
    builder = StateGraph(state).add_node("work", node, cache_policy=policy or CachePolicy())
    builder.add_edge(START, "work")
    if then:
        builder.add_node("negate", lambda state: {"number": -state["number"]})
        then(builder)
    return builder.compile(cache=RehitNodeCache(store), **options)


def scaling(factor, calls):
    def scale(state):
        calls.append(state)
        return {"number": state["number"] * factor}

    return scale


async def test_a_node_runs_once_across_restarts_until_it_is_cleared(tmp_path):
    calls = []
    for _ in range(2):
        with rehit.Cache(tmp_path) as cache:
            graph = graph_of(scaling(2, calls), cache)
            assert graph.invoke({"number": 2}) == await graph.ainvoke({"number": 2}) == {"number": 4}
            assert await graph.ainvoke({"number": 3}) == {"number": 6}
    assert len(calls) == 2
    with rehit.Cache(tmp_path) as cache:
        cache.memoize(abs)(-1), graph_of(scaling(2, calls), cache).clear_cache()
        assert cache.stats()["entries"] == 1


def test_a_nodes_code_captured_values_and_edges_count(store):
    def result(node, then=None):
        return graph_of(node, store, then=then).invoke({"number": 2})["number"]

    assert [result(scaling(factor, [])) for factor in (2, 3, 2)] == [4, 6, 4]
    assert [result(lambda state: {"number": 1}), result(lambda state: {"number": 5})] == [1, 5]
    assert result(scaling(2, []), lambda builder: builder.add_edge("work", "negate")) == -4
    for goal, expected in ((END, 4), ("negate", -4), (END, 4)):
        branch = lambda builder, goal=goal: builder.add_conditional_edges("work", lambda _: goal)  # noqa: E731
        assert result(scaling(2, []), branch) == expected
    assert store.stats()["hits"] == 2


class WiderState(State):
    is_negative: bool


@pytest.mark.parametrize("is_sent", [False, True])
def test_state_that_only_a_conditional_edge_reads_counts(store, is_sent):
    def choose(state: WiderState):
        return "negate" if state["is_negative"] else END

    calls = []
    builder = StateGraph(WiderState).add_node("negate", lambda state: {"number": -state["number"]})
    schema = WiderState if is_sent else State
    builder.add_node("work", scaling(2, calls), input_schema=schema, cache_policy=CachePolicy())
    builder.add_conditional_edges(START, lambda _: Send("work", {"number": 2}) if is_sent else "work")
    graph = builder.add_conditional_edges("work", choose).compile(cache=RehitNodeCache(store))
    results = [graph.invoke({"number": 2, "is_negative": sign})["number"] for sign in (False, True) * 2]
    assert (results, len(calls)) == ([4, -4, 4, -4], 2)


def test_a_runs_configuration_and_context_count(store):
    @dataclass
    class Context:
        bonus: int

    def add(state, config, runtime):
        return {"number": config["configurable"]["user"] + runtime.context.bonus}

    graph = graph_of(add, store)
    for thread, (user, bonus) in enumerate([(1, 10), (2, 10), (1, 20), (1, 10)]):
        config = {"configurable": {"user": user, "thread_id": thread}}
        assert graph.invoke({"number": 0}, config, context=Context(bonus)) == {"number": user + bonus}
    assert store.stats()["hits"] == 1


def test_a_file_that_a_node_reads_counts(store, tmp_path):
    path = tmp_path / "number-0"
    graph = graph_of(
        lambda state: {"number": int((tmp_path / f"number-{state['number']}").read_text())}, store
    )
    for text in ("1", "22"):
        path.write_text(text)
        assert graph.invoke({"number": 0}) == graph.invoke({"number": 0}) == {"number": int(text)}
    assert store.stats()["hits"] == 2


def test_one_question_twice_in_a_thread_leaves_both_answers(store, provider):
    model = ChatOpenAI(model="m", api_key="k", base_url=provider.url)
    policy = CachePolicy(key_func=lambda state: state["messages"][-1].text)
    answer = lambda state: {"messages": [model.invoke(state["messages"][-1:])]}  # noqa: E731
    graph = graph_of(answer, store, MessagesState, policy, checkpointer=InMemorySaver())
    for _ in range(2):
        messages = graph.invoke({"messages": "Hi"}, {"configurable": {"thread_id": 1}})["messages"]
    assert [message.text for message in messages] == ["Hi", "answer 1"] * 2 and type(messages[3]) is AIMessage


def test_sends_subgraphs_and_tasks_are_cached(store):
    class Totals(TypedDict):
        parts: Annotated[list, operator.add]

    calls = []
    builder = StateGraph(Totals).add_node("split", lambda state: {}, cache_policy=CachePolicy())
    builder.add_node("part", lambda number: {"parts": [number]}, cache_policy=CachePolicy())
    builder.add_edge(START, "split").add_conditional_edges(
        "split", lambda _: [Send("part", n) for n in (1, 2)]
    )
    graph = builder.compile(cache=RehitNodeCache(store))
    assert graph.invoke({"parts": []}) == graph.invoke({"parts": []}) == {"parts": [1, 2]}
    assert store.stats()["hits"] == 3
    for factor in (2, 3, 2):
        inner = StateGraph(State).add_node("scale", scaling(factor, calls)).add_edge(START, "scale").compile()
        assert graph_of(inner, store).invoke({"number": 1}) == {"number": factor}
    double = task(cache_policy=CachePolicy())(scaling(2, calls))
    flow = entrypoint(cache=RehitNodeCache(store))(lambda number: double({"number": number}).result())
    assert flow.invoke(4) == flow.invoke(4) == {"number": 8} and len(calls) == 3


def test_a_policys_ttl_and_rehit_disable_apply(store, monkeypatch):
    calls = []
    expiring = graph_of(scaling(2, calls), store, policy=CachePolicy(ttl=0))
    expiring.invoke({"number": 1}), expiring.invoke({"number": 1})
    graph = graph_of(scaling(2, calls), store)
    graph.invoke({"number": 1}), monkeypatch.setenv("REHIT_DISABLE", "1"), graph.invoke({"number": 1})
    assert len(calls) == 4


def test_a_program_can_use_the_cache_directly(store):
    cache, keys = RehitNodeCache(store), [(("a",), "1"), (("b",), "1")]
    cache.set({key: ({"of": key[0]}, None) for key in keys})
    cache.clear([("a",)])
    assert cache.get(keys) == {keys[1]: {"of": ("b",)}}
