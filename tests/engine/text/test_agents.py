"""Tools and JSON through the OpenAI SDK and LangChain. Only a grammar makes this random model fit."""

import json
import shutil
from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from rehit.engine import Engine
from tests.engine.models import edit_json
from tests.support.gateway import Gateway, is_hit

CHAT, FRESH = "/v1/chat/completions", {"cache-control": "no-cache"}
QUESTION = [{"role": "user", "content": "Weather?"}]


class Place(BaseModel):
    city: Literal["Oslo", "Quito"]


class Weather(BaseModel):
    place: Place
    days: int = Field(ge=1, le=9)


TOOLS = [openai.pydantic_function_tool(Weather)]


@pytest.fixture(scope="module")
def gateway(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    model = shutil.copytree(tiny, folder / "model")
    edit_json(model / "config.json", max_position_embeddings=4096)
    edit_json(model / "generation_config.json", top_k=1, repetition_penalty=1.5)
    Engine(tiny, pool_size="1MB").close()  # compiled once, for both processes
    with Gateway(folder, "--model", model, "--threads", 1) as running:
        yield running


@pytest.fixture
def client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sk-one", max_retries=0) as sdk:
        yield sdk.chat.completions


def test_a_call_is_the_same_plain_streamed_and_stored_and_its_result_goes_back(client, gateway):
    request = {"model": "default", "messages": QUESTION, "tools": TOOLS, "temperature": 0}
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    with client.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert is_hit(gateway.post(CHAT, request))
    plain = client.parse(**request, extra_headers=FRESH)
    (call,), (streamed_call,) = plain.choices[0].message.tool_calls, streamed.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert (call.function.arguments, call.id == streamed_call.id) == (streamed_call.function.arguments, False)
    assert (plain.choices[0].finish_reason, streamed.finish_reason) == ("tool_calls", "tool_calls")
    assert plain.choices[0].message.content is None

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    history = [*QUESTION, plain.choices[0].message.model_dump(), result]
    answer = client.create(model="default", messages=history, tools=TOOLS, max_tokens=9)
    assert (answer.choices[0].message.tool_calls, answer.choices[0].finish_reason) == (None, "length")
    assert answer.usage.prompt_tokens_details.cached_tokens >= plain.usage.total_tokens - 1


def test_every_choice_fits_the_schema(client):
    reply = client.parse(
        model="default", messages=QUESTION, response_format=Weather, n=8, extra_body={"top_k": 0}
    )
    assert {type(choice.message.parsed) for choice in reply.choices} == {Weather}
    assert len({choice.message.content for choice in reply.choices}) > 1


def test_json_mode_gives_an_object(client):
    closers = {"1": 15, "92": 30}  # a quote and a closing brace, so that the object ends
    reply = client.create(
        model="default", messages=QUESTION, response_format={"type": "json_object"}, logit_bias=closers
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_call_that_is_cut_off_ends_with_length(client):
    request = {"model": "default", "messages": QUESTION, "tools": TOOLS, "tool_choice": "required"}
    choice = client.create(**request, max_tokens=52).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"place')


def test_only_a_strict_schema_is_refused_for_a_keyword_that_cannot_be_enforced(client):
    def ask(strict):
        schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 1, "uniqueItems": True}
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": strict}}
        return client.create(model="default", messages=QUESTION, response_format=wanted)

    assert json.loads(ask(False).choices[0].message.content) in ([], [True], [False])
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(True)


@pytest.mark.parametrize("streaming", [False, True])
def test_langchain_binds_tools_and_structures_output(streaming, gateway):
    model = ChatOpenAI(model="default", base_url=f"{gateway.url}/v1", api_key="sk-one", streaming=streaming)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Weather, method=method).invoke("Weather?"), Weather)
    asked = model.bind_tools([Weather, Place], tool_choice="Place").invoke("Where?")
    (call,) = asked.tool_calls
    assert (call["name"], list(call["args"])) == ("Place", ["city"])
    history = [HumanMessage("Where?"), asked, ToolMessage("Rain", tool_call_id=call["id"])]
    assert model.bind_tools([Weather, Place]).invoke(history, max_tokens=9).content


def test_the_models_own_defaults_apply_unless_the_request_sets_them(client):
    def text(**fields):
        reply = client.create(model="default", messages=QUESTION, max_tokens=40, extra_body=fields)
        return reply.choices[0].message.content

    assert text(seed=1) == text(seed=2) == text(temperature=0, repetition_penalty=1.5)
    assert len({text(seed=1), text(seed=1, top_k=0), text(repetition_penalty=1)}) == 3


def test_a_salt_separates_pages(client):
    def reused(salt):
        request = {
            "model": "default",
            "messages": [{"role": "user", "content": "Salt " * 20}],
            "max_tokens": 1,
        }
        reply = client.create(**request, extra_body={"cache_salt": salt}, extra_headers=FRESH)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [reused(salt) for salt in ("a", "b", "a")] == [0, 0, 118]
