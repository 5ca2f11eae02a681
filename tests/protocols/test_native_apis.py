"""What the providers' own APIs key on, bypass, and refuse to store."""

import json
from urllib.parse import quote

import pytest

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.base import JSON_TYPE, Answer
from rehit.protocols.ignore import IgnoreRule
from rehit.protocols.registry import embeddings_beside, find_api, guess_api, is_provider_route
from tests.protocols.native import CASES, GENERATE, LLAMA, SCHEMA, VERTEX, parse
from tests.support.native_apis import FRAMES, model_chunks

GEMINI, OLLAMA, CONVERSE, COHERE = (CASES[name] for name in ("gemini", "ollama", "converse", "cohere"))
CLAUDE = CASES["bedrock claude"]


def verdict(api, query, content_type, body):
    """None if the reply is stored, and otherwise the reason."""
    answer = api.read(query, content_type, body)
    if not isinstance(answer, Answer):
        return answer.reason
    return Reason.UNUSABLE if api.schema_checks(query, answer) is None else None


@pytest.mark.parametrize("name", CASES)
def test_the_seam_serves_judges_pinned_answers_and_follow_ups(name):
    case = CASES[name]
    api, query = case.parse(True)
    assert (api.conversation(query).question, query.model in ("m", "amazon.nova")) == ("Hi", True)
    assert [(part.role, part.text) for part in api.prefix(query)] == [("user", "Hi")]
    assert api.conversation(case.parse(**case.tools)[1]).has_tools
    assert api.conversation(query).context == api.conversation(case.parse(question="Other")[1]).context

    pinned = api.read(query, *api.render(query, api.compose(query, "Fixed.")))
    assert api.answer_text(pinned) == "Fixed."

    conversation = api.conversation(parse(case.paths[True], api.follow_up_body(query, "Hello.", "And?"))[1])
    assert (conversation.turns, conversation.question) == ([("user", "Hi"), ("assistant", "Hello.")], "And?")

    path, _, query_string = case.paths[True].partition("?")
    target = api.question_target(path, query_string, "us.amazon.nova:1")
    asked_api, asked = parse("?".join(target), api.question_body("us.amazon.nova:1", "Same?"))
    assert (asked_api, asked.model, asked.stream, asked.bypass) == (api, "us.amazon.nova:1", False, None)


@pytest.mark.parametrize("name", CASES)
def test_an_ignore_rule_reads_each_apis_turns(name):
    rules = [IgnoreRule(pattern=r"\d+", roles=("user",), model="*m*")]
    one, same, other = (
        CASES[name].parse(ignore=rules, question=text)[1] for text in ("At 1", "At 2", "On 2")
    )
    assert one.identity == same.identity != other.identity


@pytest.mark.parametrize("name", CASES)
def test_a_call_must_be_to_an_offered_tool_and_is_checked_against_its_schema(name):
    case = CASES[name]
    for stream in (False, True):
        (api, query), reply = case.parse(stream, **case.tools), case.reply(stream, **case.tools)
        assert api.schema_checks(query, api.read(query, *reply)) == [(SCHEMA, {"city": "Oslo"})]
        assert verdict(*case.parse(stream), *reply) == Reason.UNUSABLE
        assert verdict(*case.parse(stream), *case.reply(stream, " ")) == Reason.EMPTY


def test_google_has_two_spellings_of_each_field_but_not_of_a_schemas():
    def identity(**fields):
        return GEMINI.parse(**fields)[1].identity

    assert identity(generation_config={"top_p": 1, "seed": 2}) == identity(
        generationConfig={"seed": 2, "topP": 1.0}
    )
    assert identity(generationConfig={"top_p": 1, "topP": 0}) != identity(generationConfig={"topP": 0})
    schemas = [{"responseJsonSchema": {"properties": {name: {}}}} for name in ("first_name", "firstName")]
    assert identity(generationConfig=schemas[0]) != identity(generationConfig=schemas[1])


def test_what_only_steers_the_providers_own_cache_does_not_count():
    point = {"cachePoint": {"type": "default"}}
    marked = [{"content": [{"text": "Hi"}, point], "role": "user"}]
    assert CONVERSE.parse(messages=marked)[1].identity == CONVERSE.parse()[1].identity
    assert OLLAMA.parse(keep_alive="1h")[1].identity == OLLAMA.parse()[1].identity


@pytest.mark.parametrize(
    ("case", "fields", "reason"),
    [
        (GEMINI, {"tools": [{"googleSearch": {}}]}, "hosted-tool"),
        (GEMINI, {"tools": {"code_execution": {}}}, "hosted-tool"),
        (GEMINI, {"tools": [{"functionDeclarations": [], "newTool": {}}]}, "hosted-tool"),
        (GEMINI, {"tools": [{"function_declarations": [], "retrieval": None}, {"computerUse": {}}]}, None),
        (GEMINI, {"cachedContent": "cachedContents/1"}, "stateful"),
        (CONVERSE, {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}, "hosted-tool"),
        (CONVERSE, {"additionalModelRequestFields": {"tools": [{"type": "web_search_1"}]}}, "hosted-tool"),
        (CONVERSE, {"promptVariables": {"topic": {"text": "x"}}}, "stateful"),
        (
            CASES["nova"],
            {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}},
            "hosted-tool",
        ),
        (CLAUDE, {"tools": [{"type": "web_search_20250305"}]}, "hosted-tool"),
        (CLAUDE, {"tools": [{"type": "tool_search_tool_bm25_20251119"}]}, None),
        (LLAMA, {"tools": [{"type": "browser_search"}]}, "hosted-tool"),
        (COHERE, {"tools": [{"type": "web_search"}]}, "hosted-tool"),
        (OLLAMA, {"messages": []}, "prewarm"),
        (GENERATE, {"prompt": "", "keep_alive": 0}, "prewarm"),
    ],
)
def test_what_bypasses(case, fields, reason):
    assert case.parse(**fields)[1].bypass == reason


@pytest.mark.parametrize(
    ("case", "wrap"),
    [
        (GEMINI, lambda settings: {"generation_config": settings}),
        (OLLAMA, lambda settings: {"options": settings}),
        (CONVERSE, lambda settings: {"inferenceConfig": settings}),
        (COHERE, dict),
        (CLAUDE, dict),
        (LLAMA, dict),
        (LLAMA, lambda settings: {"textGenerationConfig": settings}),
    ],
)
def test_a_temperature_asks_for_a_sample(case, wrap):
    for settings, expected in (
        ({}, [False, True]),
        ({"temperature": 0}, [False] * 2),
        ({"temperature": 1}, [True] * 2),
    ):
        api, query = case.parse(**wrap(settings))
        assert [api.asks_for_sample(query, by_default) for by_default in (False, True)] == expected


@pytest.mark.parametrize(
    ("case", "part", "is_remote"),
    [
        (GEMINI, {"file_data": {"file_uri": "gs://bucket/a.pdf"}}, True),
        (
            GEMINI,
            {"fileData": {"fileUri": "https://generativelanguage.googleapis.com/v1beta/files/a"}},
            False,
        ),
        (GEMINI, {"functionResponse": {"response": {"url": "https://example.com"}}}, False),
        (GEMINI, {"functionResponse": {"parts": [{"fileData": {"fileUri": "https://example.com/a"}}]}}, True),
        (CONVERSE, {"image": {"source": {"s3Location": {"uri": "s3://bucket/a.png"}}}}, True),
        (CONVERSE, {"toolResult": {"content": [{"json": {"url": "https://example.com"}}]}}, False),
    ],
)
def test_remote_content(case, part, is_remote):
    turns = {"contents": [{"parts": [part]}]} if case is GEMINI else {"messages": [{"content": [part]}]}
    api, query = case.parse(**turns)
    assert api.has_remote_content(query) == is_remote


@pytest.mark.parametrize(
    ("case", "usual", "cut", "limit", "filtered"),
    [
        (GEMINI, b'"STOP"', b'"MAX_TOKENS"', {"generationConfig": {"maxOutputTokens": 5}}, b'"SAFETY"'),
        (OLLAMA, b'"stop"', b'"length"', {"options": {"num_predict": 5}}, b'"unload"'),
        (
            CONVERSE,
            b'"end_turn"',
            b'"max_tokens"',
            {"inferenceConfig": {"maxTokens": 5}},
            b'"guardrail_intervened"',
        ),
        (COHERE, b'"COMPLETE"', b'"MAX_TOKENS"', {"max_tokens": 5}, b'"ERROR"'),
        (LLAMA, b'"stop"', b'"length"', {"max_gen_len": 5}, b'"content_filtered"'),
    ],
)
def test_a_cut_is_stored_only_at_the_callers_own_limit(case, usual, cut, limit, filtered):
    content_type, body = case.reply()
    assert verdict(*case.parse(), content_type, body) is None
    assert verdict(*case.parse(), content_type, body.replace(usual, cut)) == Reason.UNUSABLE
    assert verdict(*case.parse(**limit), content_type, body.replace(usual, cut)) is None
    assert verdict(*case.parse(**limit), content_type, body.replace(usual, filtered)) is not None


@pytest.mark.parametrize(
    ("case", "fields"),
    [
        (
            GEMINI,
            {"generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": SCHEMA}},
        ),
        (OLLAMA, {"format": SCHEMA}),
        (COHERE, {"response_format": {"type": "json_object", "json_schema": SCHEMA}}),
        (
            CONVERSE,
            {"outputConfig": {"textFormat": {"structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}}},
        ),
    ],
)
def test_json_is_checked_against_its_schema(case, fields):
    api, query = case.parse(**fields)
    assert api.conversation(query).has_schema
    assert verdict(api, query, *case.reply(text='{"city":')) == Reason.UNUSABLE
    assert api.schema_checks(query, api.read(query, *case.reply(text="{}"))) == [(SCHEMA, {})]


def test_googles_own_schemas_are_read_as_json_schema():
    ages = {"type": "ARRAY", "min_items": "1", "items": {"type": "INTEGER", "minimum": 0}, "nullable": True}
    config = {
        "responseMimeType": "application/json",
        "responseSchema": {"type": "OBJECT", "properties": {"all_ages": ages}},
    }
    api, query = GEMINI.parse(generationConfig=config)
    ((schema, _),) = api.schema_checks(query, api.read(query, *GEMINI.reply(text="{}")))
    array = {"minItems": 1, "type": "array", "items": {"minimum": 0, "type": "integer"}}
    assert schema == {"type": "object", "properties": {"all_ages": {"anyOf": [array, {"type": "null"}]}}}


def gemini_stream(*pieces):
    counts = {
        "promptTokenCount": 9,
        "cachedContentTokenCount": 4,
        "candidatesTokenCount": 2,
        "thoughtsTokenCount": 3,
    }
    chunks = [{"candidates": [piece], "usageMetadata": counts} for piece in pieces]
    return b"".join(b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks)


def test_geminis_thoughts_and_signatures_stay_on_their_own_parts():
    parts = [
        {"text": "Let ", "thought": True},
        {"text": "me", "thought": True},
        {"text": "Ye"},
        {"text": "s"},
    ]
    parts += [{"text": "", "thoughtSignature": "one"}, {"text": "!"}]
    body = gemini_stream(*({"content": {"parts": [part]}} for part in parts), {"finishReason": "STOP"})
    api, query = GEMINI.parse(True)
    answer = api.read(query, "text/event-stream", body)
    assert (api.answer_text(answer), answer.usage) == ("Yes!", Usage(input=5, output=5, cache_read=4))
    assert json.loads(api.render(GEMINI.parse()[1], answer)[1])["candidates"][0]["content"]["parts"] == [
        {"text": "Let me", "thought": True},
        {"text": "Yes", "thoughtSignature": "one"},
        {"text": "!"},
    ]


def test_gemini_replies_that_are_not_stored():
    api, query = GEMINI.parse(True)
    said = {"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}
    for body, reason in (
        (gemini_stream(said | {"groundingMetadata": {"webSearchQueries": ["x"]}}), Reason.HOSTED_TOOL),
        (gemini_stream(said, {"index": 1, "content": said["content"]}), Reason.CUT),
        (gemini_stream(said, said), Reason.UNFINISHED),
        (gemini_stream(said) + b'{\n "error": {"code": 500}\n}\n', Reason.ERROR),
        (b'data: {"promptFeedback": {"blockReason": "SAFETY"}}\n\n', Reason.UNUSABLE),
    ):
        assert verdict(api, query, "text/event-stream", body) == reason


def test_converse_streams_reasoning_and_citations_without_loss():
    api, plain = CONVERSE.parse()
    reply = json.loads(CONVERSE.reply()[1])
    reply["output"]["message"]["content"] += [
        {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "sig"}}},
        {"reasoningContent": {"redactedContent": "c2VjcmV0"}},
        {"citationsContent": {"content": [{"text": "So"}], "citations": [{"title": "A"}]}},
    ]
    streamed = CONVERSE.parse(True)[1]
    stream = api.render(streamed, api.read(plain, JSON_TYPE, json.dumps(reply).encode()))
    assert json.loads(api.render(plain, api.read(streamed, *stream))[1]) == reply


def guarded(action):
    trace = {"amazon-bedrock-trace": {"guardrail": {"action": action}}}
    return {"generation": "Hi", "stop_reason": "stop", "amazon-bedrock-guardrailAction": "INTERVENED"} | trace


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ({"results": [{"outputText": "Hi", "completionReason": "FINISH"}]}, None),
        ({"outputs": [{"text": "Hi", "stop_reason": "stop"}]}, None),
        ({"generations": [{"text": "Hi", "finish_reason": "COMPLETE"}]}, None),
        ({"text": "Hi", "finish_reason": "COMPLETE"}, None),
        ({"completions": [{"data": {"text": "Hi"}, "finishReason": {"reason": "endoftext"}}]}, None),
        ({"completion": "Hi", "stop_reason": "stop_sequence"}, None),
        ({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}, None),
        ({"embeddings": [{"embeddingType": "TEXT", "embedding": [0.5]}]}, None),
        ({"results": [{"index": 0, "relevance_score": 0.5}]}, None),
        ({"images": ["aGk="], "finish_reasons": [None]}, None),
        (guarded("ANONYMIZED"), None),
        (guarded("BLOCKED"), "unusable"),
        ({"artifacts": [{"base64": "aGk=", "finishReason": "CONTENT_FILTERED"}]}, "unusable"),
        ({"embedding": [0, 0.0]}, "unusable"),
        ({"results": [{"outputText": "", "completionReason": "FINISH"}]}, "empty"),
        ({"novel": "Hi"}, "unfinished"),
    ],
)
def test_invoke_models_families(reply, reason):
    assert verdict(*LLAMA.parse(), JSON_TYPE, json.dumps(reply).encode()) == reason


@pytest.mark.parametrize(
    "events",
    [
        [{"outputText": "H", "index": 0}, {"outputText": "i", "index": 0, "completionReason": "FINISH"}],
        [
            {"outputs": [{"text": "Hi", "stop_reason": None}]},
            {"outputs": [{"text": "", "stop_reason": "stop"}]},
        ],
        [{"choices": [{"delta": {"content": "Hi"}}]}, {"choices": [{"delta": {}, "finish_reason": "stop"}]}],
        [{"text": "Hi", "is_finished": False}, {"finish_reason": "COMPLETE", "response": {"text": "Hi"}}],
    ],
)
def test_invoke_models_streams(events):
    (api, query), chunks = LLAMA.parse(True), model_chunks(events)
    assert api.read(query, FRAMES, b"".join(chunks)).usage == Usage(10, 5)
    assert [verdict(api, query, FRAMES, body) for body in (b"".join(chunks), chunks[0])] == [None, Reason.CUT]


@pytest.mark.parametrize(
    ("path", "wrap", "tool"),
    [
        ("/v1/messages/count_tokens", dict, {"type": "mcp_toolset"}),
        ("/v1/responses/input_tokens", dict, {"type": "mcp"}),
        ("/v1/responses/compact", lambda tools: tools | {"input": "Hi"}, {"type": "mcp"}),
        ("/v1beta/models/m:countTokens", lambda tools: {"generateContentRequest": tools}, {"urlContext": {}}),
        (
            "/model/m/count-tokens",
            lambda tools: {"input": {"converse": {"toolConfig": tools}}},
            {"systemTool": {}},
        ),
    ],
)
def test_a_prompt_with_a_hosted_tool_is_counted_afresh(path, wrap, tool):
    assert [parse(path, wrap({"tools": tools}))[1].bypass for tools in ([], [tool])] == [None, "hosted-tool"]


def test_one_route_can_carry_several_formats():
    assert parse("/api/embeddings", {"model": "m", "input": "prompt?"})[0].name == "embeddings"
    assert parse("/api/embeddings", {"model": "m", "prompt": "input?"})[0].name == "ollama-embedding"
    assert parse("/v2/embed", {"texts": ["a"], "images": []})[0].name == "cohere-embed"
    assert parse("/v2/embed", {"images": ["data:image/png;base64,aGk="]})[0].name == "cohere-embed-media"
    assert parse("/model/amazon.titan-embed-text-v2/invoke", {"inputText": "a"})[0].layer == "embedding"
    assert find_api("POST", "/model/m/invoke").parse(b"\x89PNG", {}, path="/model/m/invoke") is None
    assert find_api("POST", "/v1/projects/p/locations/l/endpoints/7:predict") is None
    assert [guess_api(case.body(system=[])).name for case in (GEMINI, CONVERSE)] == ["gemini", "converse"]


def test_the_gateways_own_key_is_spent_only_on_real_routes():
    arn = quote("arn:aws:bedrock:us-east-1:0:inference-profile/us.amazon.nova-pro-v1:0", safe="")
    allowed = [path.partition("?")[0] for case in CASES.values() for path in case.paths.values()]
    allowed += [f"/model/{arn}/converse", "/v2/rerank", "/rerank", "/v1/moderations", "/v1/audio/speech"]
    allowed += ["/v1/images/generations", "/v1/messages/count_tokens", "/v1/responses/input_tokens"]
    allowed += [
        f"{VERTEX}/anthropic/models/count-tokens:rawPredict",
        f"{VERTEX}/google/models/imagen-4:predict",
    ]
    assert [path for path in allowed if not is_provider_route(path)] == []
    refused = ["/model/..%2Ffiles/converse", "/files/x:generateContent", "/api/delete", "/files/../api/chat"]
    assert not any(map(is_provider_route, refused))


def test_the_semantic_cache_finds_each_servers_embeddings():
    for case, expected in (
        (GEMINI, "/v1beta/models/e:batchEmbedContents"),
        (OLLAMA, "/api/embed"),
        (COHERE, "/v2/embed"),
    ):
        api, path = embeddings_beside(case.parse()[0], case.paths[True].partition("?")[0], "e")
        found, query = parse(path, api.inputs_body("e", ["a", "b"]))
        assert (path, found, query.model, len(api.inputs(query))) == (expected, api, "e", 2)
