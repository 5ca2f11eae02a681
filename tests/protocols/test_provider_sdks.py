"""Each provider's own SDK, through `rehit serve`: plain and streamed, with a tool call, and then for free."""

import json

import anthropic
import boto3
import botocore
import cohere
import ollama
import openai
import pytest
from botocore.config import Config
from google import genai
from google.genai import types
from google.oauth2.credentials import Credentials

from tests.support.gateway import Gateway
from tests.support.native_apis import ARGUMENTS, vector_of
from tests.support.provider import Provider

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}


@pytest.fixture(scope="module")
def upstream():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def url(tmp_path_factory, upstream):
    with Gateway(tmp_path_factory.mktemp("gateway"), "--upstream", upstream.url) as gateway:
        yield gateway.url


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, upstream):
    upstream.reset()
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


def gemini_client(url):
    return genai.Client(api_key="dummy", http_options={"base_url": url})


def vertex_client(url):
    place = {"project": "p", "location": "global", "credentials": Credentials("dummy")}
    return genai.Client(vertexai=True, **place, http_options={"base_url": url})


def bedrock_client(url):
    dummy = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    config = Config(signature_version=botocore.UNSIGNED, proxies={})
    return boto3.Session(**dummy).client("bedrock-runtime", endpoint_url=url, config=config)


def ask_google(client, question, stream):
    declared = types.FunctionDeclaration(name="weather", parameters_json_schema=SCHEMA)
    config = {"tools": [types.Tool(function_declarations=[declared])]}
    request = {"model": "gemini-3-flash", "contents": question, "config": config}
    with client:
        generate = client.models.generate_content_stream if stream else client.models.generate_content
        replies = list(generate(**request)) if stream else [generate(**request)]
    parts = [part for reply in replies for part in reply.parts]
    (call,) = [part for part in parts if part.function_call]
    assert replies[-1].usage_metadata.total_token_count == 15
    text = "".join(part.text or "" for part in parts)
    return text, call.function_call.name, call.function_call.args, call.thought_signature


def ask_ollama(url, question, stream):
    turns = [{"role": "user", "content": question}]
    reply = ollama.Client(host=url, trust_env=False).chat("llama", turns, tools=[FUNCTION], stream=stream)
    replies = list(reply) if stream else [reply]
    (call,) = [call.function for reply in replies for call in reply.message.tool_calls or ()]
    assert (replies[-1].done, replies[-1].eval_count) == (True, 5)
    return "".join(reply.message.content for reply in replies), call.name, call.arguments


def ask_converse(url, question, stream):
    client = bedrock_client(url)
    request = {
        "modelId": "arn:aws:bedrock:us-east-1:000000000000:inference-profile/us.amazon.nova-pro-v1:0",
        "messages": [{"role": "user", "content": [{"text": question}]}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]},
    }
    if not stream:
        text, block = client.converse(**request)["output"]["message"]["content"]
        return (
            text["text"],
            block["toolUse"]["name"],
            block["toolUse"]["input"],
            block["toolUse"]["toolUseId"],
        )
    events = list(client.converse_stream(**request)["stream"])
    deltas = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
    (use,) = [
        event["contentBlockStart"]["start"]["toolUse"] for event in events if "contentBlockStart" in event
    ]
    arguments = json.loads("".join(delta["toolUse"]["input"] for delta in deltas if "toolUse" in delta))
    assert events[-1]["metadata"]["usage"]["totalTokens"] == 15
    return "".join(delta.get("text", "") for delta in deltas), use["name"], arguments, use["toolUseId"]


def ask_claude(client, question, stream):
    request = {"model": "claude-x", "max_tokens": 99, "messages": [{"role": "user", "content": question}]}
    request["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    if stream:
        with client.messages.stream(**request) as events:
            text, use = events.get_final_message().content
    else:
        text, use = client.messages.create(**request).content
    return text.text, use.name, use.input, use.id


def ask_cohere(url, question, stream):
    client = cohere.ClientV2("dummy", base_url=url)
    request = {"model": "command", "messages": [{"role": "user", "content": question}], "tools": [FUNCTION]}
    if not stream:
        message = client.chat(**request).message
        call = message.tool_calls[0].function
        return message.content[0].text, call.name, json.loads(call.arguments)
    events = list(client.chat_stream(**request))
    text = "".join(event.delta.message.content.text for event in events if event.type == "content-delta")
    calls = [
        e.delta.message.tool_calls.function
        for e in events
        if e.type in ("tool-call-start", "tool-call-delta")
    ]
    return text, calls[0].name, json.loads("".join(call.arguments for call in calls))


def vertex_claude(url):
    return anthropic.AnthropicVertex(
        project_id="p", region="global", access_token="dummy", base_url=f"{url}/v1"
    )


def bedrock_claude(url):
    return anthropic.AnthropicBedrock(api_key="dummy", aws_region="us-east-1", base_url=url)


ASKERS = {
    "gemini": lambda url, *rest: ask_google(gemini_client(url), *rest),
    "vertex": lambda url, *rest: ask_google(vertex_client(url), *rest),
    "ollama": ask_ollama,
    "converse": ask_converse,
    "claude on bedrock": lambda url, *rest: ask_claude(bedrock_claude(url), *rest),
    "claude on vertex": lambda url, *rest: ask_claude(vertex_claude(url), *rest),
    "cohere": ask_cohere,
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ASKERS)
def test_the_second_run_makes_no_call(url, upstream, name, stream):
    ask, question = ASKERS[name], f"{name} {stream}"
    first = ask(url, question, stream)
    assert first[:3] == ("answer 1", "weather", ARGUMENTS)
    assert ask(url, question, stream) == first and len(upstream.calls) == 1
    other_form = ask(url, question, not stream)
    if name == "cohere":  # its calls are not converted, so each form has its own entry
        assert ask(url, question, not stream) == other_form and len(upstream.calls) == 2
    else:
        assert other_form == first and len(upstream.calls) == 1


def embed_with_google(client, model, texts):
    with client:
        return [row.values for row in client.models.embed_content(model=model, contents=texts).embeddings]


def embed_with_cohere(url, texts):
    request = {"model": "embed", "input_type": "classification", "embedding_types": ["float", "int8"]}
    reply = cohere.ClientV2("dummy", base_url=url).embed(texts=texts, **request)
    assert (reply.texts, len(reply.embeddings.int8)) == (texts, len(texts))
    assert reply.meta.billed_units.input_tokens == 3 * len(texts)
    return reply.embeddings.float_


EMBEDDERS = {
    "gemini": lambda url, texts: embed_with_google(gemini_client(url), "gemini-embedding-001", texts),
    "vertex": lambda url, texts: embed_with_google(vertex_client(url), "text-embedding-005", texts),
    "ollama": lambda url, texts: ollama.Client(host=url, trust_env=False).embed("nomic", texts).embeddings,
    "cohere": embed_with_cohere,
}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_only_unseen_inputs_are_embedded(url, upstream, name):
    for texts in (["bee"], ["ant", "bee", "cat", "ant"], ["cat", "bee"]):
        assert EMBEDDERS[name](url, texts) == [vector_of(text) for text in texts]
    sent = [[call.body.count(word) for word in (b"ant", b"bee", b'cat"')] for call in upstream.calls]
    assert sent == [[0, 1, 0], [1, 0, 1]]


def test_invoke_model_keeps_its_counts_and_its_stream(url, upstream):
    client, request = bedrock_client(url), {"modelId": "meta.llama3", "body": json.dumps({"prompt": "Hi"})}
    for _ in range(2):
        reply = client.invoke_model(**request)
        assert json.load(reply["body"])["generation"] == "answer 1"
        events = client.invoke_model_with_response_stream(**request)["body"]
        assert "".join(json.loads(event["chunk"]["bytes"])["generation"] for event in events) == "answer 2"
    assert reply["ResponseMetadata"]["HTTPHeaders"]["x-amzn-bedrock-input-token-count"] == "10"


def test_calls_that_generate_no_text(url, upstream):
    client, turns = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy"), [{"role": "user", "content": "Hi"}]
    claudes = (anthropic.Anthropic(base_url=url, api_key="dummy"), vertex_claude(url), bedrock_claude(url))

    def run():
        with gemini_client(url) as gemini:
            return [
                client.moderations.create(input="Hi").id,
                client.audio.speech.create(model="tts", voice="ash", input="Hi").content,
                client.images.generate(prompt="A cat", extra_headers={"Rehit-Sample": "1"}).data[0].b64_json,
                client.responses.input_tokens.count(model="m", input="Hi").input_tokens,
                *(claude.messages.count_tokens(model="m", messages=turns).input_tokens for claude in claudes),
                gemini.models.count_tokens(model="m", contents="Hi").total_tokens,
                cohere.ClientV2("dummy", base_url=url)
                .rerank(model="m", query="Hi", documents=["a", "b"])
                .results,
            ]

    assert run() == run() and len(upstream.calls) == 9
    assert client.images.generate(prompt="A cat").data != client.images.generate(prompt="A cat").data


def test_each_sdk_reads_the_gateways_own_errors(url):
    only_cached = {"Cache-Control": "only-if-cached"}
    with pytest.raises(ollama.ResponseError, match="only-if-cached"):
        ollama.Client(host=url, headers=only_cached, trust_env=False).generate("m", "New")
    client = genai.Client(api_key="dummy", http_options={"base_url": url, "headers": only_cached})
    with client, pytest.raises(genai.errors.ServerError, match="DEADLINE_EXCEEDED"):
        client.models.generate_content(model="m", contents="New")
    client = bedrock_client(url)
    client.meta.events.register(
        "before-send", lambda request, **_: request.headers.update({"Rehit-TTL": "x"})
    )
    with pytest.raises(botocore.exceptions.ClientError, match=r"ValidationException.*Rehit-TTL"):
        client.converse(modelId="m", messages=[{"role": "user", "content": [{"text": "New"}]}])
