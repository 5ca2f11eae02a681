import re

import msgspec
import pytest

from rehit.admin.stats import read_stats
from rehit.core.entry import Selector
from rehit.core.errors import ConfigError
from rehit.pipeline.exchange import PagedUpstream
from rehit.pipeline.options import Exclusion
from rehit.pipeline.request.rules import Rules
from rehit.protocols.base import Answer
from rehit.protocols.screening import all_text
from rehit.protocols.sse import SSE
from rehit.upstreams.http import HttpUpstream
from tests.support.provider import Scripted, chat_reply, event

NUMBER = r"\d{3}-\d\d-\d{4}"


def stored(rig):
    return read_stats(rig.store)["entries"]


async def test_a_sensitive_request_bypasses(rig):
    rig.start(
        exclude=(Exclusion(pattern=NUMBER), Exclusion(pattern="geheimnisträger"), Exclusion(model="hr-*"))
    )
    for _ in range(2):
        assert (await rig.ask("Mine is 123-45-6789"))[:2] == ("bypass", "rule")
        assert (await rig.ask("sent with escapes: geheimnisträger"))[:2] == ("bypass", "rule")
        assert (await rig.ask(model="hr-1"))[:2] == ("bypass", "rule")
        assert (await rig.post("/v1/embeddings", {"model": "m", "input": ["A", "123-45-6789"]}))[1] == "rule"
    assert stored(rig) == 0
    assert [(await rig.ask())[0] for _ in range(2)] == ["miss", "hit"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "A"}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "A"}], "max_tokens": 9}),
        ("/v1/completions", {"prompt": "A"}),
        ("/v1/responses", {"input": "A"}),
    ],
)
async def test_a_sensitive_answer_is_not_stored_however_it_is_split(rig, path, body, stream):
    rig.start(exclude=(Exclusion(pattern=NUMBER, where="answer"),))
    request = {"model": "m", "stream": stream, **body}
    rig.provider.answer = lambda _: "It is 123-45-6789."
    await rig.post(path, request)
    assert stored(rig) == 0
    rig.provider.answer = None
    await rig.post(path, request)
    assert stored(rig) == 1


async def test_tool_arguments_count_as_the_answer(rig):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"id": "123-45-6789"}'}}
    rig.provider.script.append(Scripted(chat_reply(None, finish_reason="tool_calls", tool_calls=[call])))
    assert (await rig.start(exclude=(Exclusion(pattern=NUMBER),)).ask())[:2] == ("miss", "rule")


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/plain", b"4111111111111111\n"),
        ("text/event-stream", event('{"text": "41111111", "score": NaN}') * 2),
    ],
)
def test_rules_see_a_bare_number_and_json_that_only_lenient_clients_read(content_type, body):
    assert re.search(r"\d{16}", all_text(Answer(body=body, content_type=content_type, form="json"), SSE))


async def test_a_function_sees_the_request_and_then_the_answer(rig, tmp_path):
    (tmp_path / "screen.py").write_text(
        "def private(request, answer):\n"
        "    question = request['messages'][0]['content']\n"
        "    assert question != 'crash'\n"
        "    return question == 'private' or answer == 'answer 3'\n"
    )
    rig.start(exclude=(Exclusion(function=f"{tmp_path / 'screen.py'}:private"),))
    results = [(await rig.ask(text))[:2] for text in ("private", "crash", "A", "A", "A")]
    assert results == [
        ("bypass", "rule"),
        ("bypass", "rule"),
        ("miss", "rule"),
        ("miss", "absent"),
        ("hit", "exact"),
    ]


class Paged(HttpUpstream, PagedUpstream):
    model = "folder/m"


@pytest.mark.parametrize(
    ("kind", "left"), [(Paged, [("answer", "folder/m")]), (HttpUpstream, [("answer", "m"), ("kv", "")])]
)
async def test_an_excluded_answer_takes_the_pages_of_an_upstream_that_keeps_them(rig, kind, left):
    rig.upstream = kind(rig.provider.url, "engine:by-name-only")
    await rig.start(exclude=(Exclusion(pattern="answer 2"),)).ask("A")
    (answer,) = rig.store.scan(Selector())
    rig.store.put_many([msgspec.structs.replace(answer, key="ab" * 20, layer="kv", model="")])
    await rig.ask("B")
    await rig.settle()
    assert sorted((entry.layer, entry.model) for entry in rig.store.scan(Selector())) == left


async def test_requests_can_be_left_out_of_entries(rig):
    await rig.start(store_requests=False).ask("prompt-canary")
    assert stored(rig) == 1
    assert not any(b"prompt-canary" in path.read_bytes() for path in rig.folder.iterdir())


@pytest.mark.parametrize(
    ("rule", "named"),
    [
        (Exclusion(), "needs a pattern"),
        (Exclusion(pattern="("), "not valid"),
        (Exclusion(function="nowhere:f"), "nowhere"),
    ],
)
def test_a_wrong_rule_is_named(rule, named):
    with pytest.raises(ConfigError, match=named):
        Rules([rule])
