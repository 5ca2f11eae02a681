"""Whatever stands in any one place of a request or a reply, reading it raises nothing."""

import json

import pytest

from rehit.protocols.base import JSON_TYPE, Answer
from rehit.protocols.text import TextApi
from tests.protocols.native import CASES, GENERATE, LLAMA, VERTEX, parse
from tests.support.native_apis import builder_for

ODD = (None, True, 7, "x", [], [7], [[]], [{}], {}, {"x": None})
SETTINGS = {
    "generationConfig": {"responseModalities": ["TEXT"]},
    "systemInstruction": {"parts": [{"text": "a"}]},
}
SETTINGS |= {"system": "a", "options": {"seed": 1}, "additionalModelRequestFields": {"tools": []}}
REQUESTS = [
    (case.paths[False], case.body(**case.tools | SETTINGS)) for case in (*CASES.values(), LLAMA, GENERATE)
]
REQUESTS += [
    ("/v1beta/models/m:batchEmbedContents", {"requests": [{"content": {"parts": [{"text": "a"}]}}]}),
    (f"{VERTEX}/google/models/text-embedding:predict", {"instances": [{"content": "a"}]}),
    ("/api/embed", {"model": "m", "input": ["a"]}),
    ("/v2/embed", {"texts": ["a"]}),
    ("/v2/rerank", {"query": "a", "documents": ["b"]}),
    ("/v1/images/generations", {"prompt": "a", "n": 1}),
]


def variants(value):
    yield from ODD
    if isinstance(value, dict):
        yield from (value | {name: odd} for name in value for odd in variants(value[name]))
    elif isinstance(value, list) and value:
        yield from ([odd, *value[1:]] for odd in variants(value[0]))


@pytest.mark.parametrize(("path", "fields"), REQUESTS)
def test_odd_requests(path, fields):
    queries = [pair for odd in variants(fields) if (pair := parse(path, odd))[1] is not None]
    assert queries
    for api, query in queries:
        assert {api.asks_for_sample(query, False), api.has_remote_content(query)} <= {False, True}
        if isinstance(api, TextApi):
            assert isinstance(api.conversation(query).question, str) and isinstance(api.prefix(query), list)


@pytest.mark.parametrize(("path", "fields"), REQUESTS)
def test_odd_replies(path, fields):
    (api, query), num_answers = parse(path, fields), 0
    for reply in variants(builder_for(path)(fields, "Hi", path)[1]):
        answer = api.read(query, JSON_TYPE, json.dumps(reply).encode())
        if isinstance(answer, Answer):
            num_answers += 1
            api.schema_checks(query, answer), api.reply_headers(JSON_TYPE, answer.body)
            assert api.expiry(answer, 0) > 0 and api.render(query, answer)
    assert num_answers
