"""Streams of every framing arrive intact however they are split, and one that is cut is never stored."""

import json
from itertools import pairwise

import pytest
from botocore.eventstream import EventStreamBuffer
from hypothesis import given, settings
from hypothesis import strategies as st

from rehit.core.reasons import Reason
from rehit.pipeline.exchange import Reply, Request, UpstreamError
from rehit.protocols.base import Answer, Unstorable
from rehit.protocols.bedrock import frames
from rehit.protocols.screening import all_text
from tests.protocols.native import CASES, GENERATE, LLAMA
from tests.support import native_apis

STREAMS = CASES | {"llama": LLAMA, "generate": GENERATE}
TEXTS = st.text(min_size=1).filter(str.strip)


class Splitting:
    """An upstream that sends one body in the given pieces."""

    service = "splitting"

    def __init__(self, content_type, body, cuts):
        self.content_type, self.num_calls = content_type, 0
        self.pieces = [body[start:end] for start, end in pairwise(sorted({0, *cuts, len(body)}))]

    async def send(self, call):
        async def chunks():
            for piece in self.pieces:
                yield piece

        self.num_calls += 1
        return Reply(200, [(b"content-type", self.content_type.encode())], chunks())


async def received(rig, case, upstream, question):
    path, _, query_string = case.paths[True].partition("?")
    request = Request(
        "POST", path, query_string, [], json.dumps(case.body(True, question, **case.tools)).encode()
    )
    body, chunks = (await rig.pipeline.handle(request, upstream)).body, []
    if isinstance(body, bytes):
        return body
    try:
        async for chunk in body:
            chunks.append(chunk)
    except UpstreamError:
        pass
    await body.aclose()
    return b"".join(chunks)


@pytest.mark.parametrize("name", STREAMS)
async def test_a_split_stream_is_stored_and_a_cut_one_is_not(rig, name):
    case, examples = STREAMS[name], []
    content_type, body = case.reply(True, **case.tools)
    offsets = st.integers(1, len(body) - 1)

    @settings(max_examples=25)
    @given(st.lists(offsets, max_size=8), st.just(len(body)) | offsets)
    def draw(cuts, length):
        examples.append(([cut for cut in cuts if cut < length], length))

    draw()
    rig.start()
    for number, (cuts, length) in enumerate([(range(len(body)), len(body)), *examples]):
        upstream = Splitting(content_type, body[:length], cuts)
        for _ in range(2):
            assert await received(rig, case, upstream, f"Question {number}") == body[:length]
        assert upstream.num_calls == (1 if body[:length] in whole_forms(body) else 2)


def whole_forms(body):
    """Cohere's `[DONE]` follows its real ending, and its older servers leave it out."""
    return body, body.removesuffix(b"data: [DONE]\n\n")


@pytest.mark.parametrize("name", STREAMS)
def test_no_prefix_of_a_stream_is_an_answer(name):
    case = STREAMS[name]
    (api, query), (content_type, body) = case.parse(True, **case.tools), case.reply(True, "Hi", **case.tools)
    for length in range(len(body) + 1):
        assert isinstance(api.read(query, content_type, body[:length]), Answer) == (
            body[:length] in whole_forms(body)
        )
    assert api.read(query, content_type, body[: len(body) // 2]).reason == Reason.CUT
    assert api.is_ending(body) == (api.name != "gemini") and not api.is_ending(body[: len(body) // 2])


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=15)
@given(text=TEXTS, stream=st.booleans())
def test_a_converted_answer_says_the_same(name, text, stream):
    case = CASES[name]
    tools = {} if name == "cohere" else case.tools
    (api, query), other = case.parse(stream, **tools), case.parse(not stream, **tools)[1]
    answer = api.read(query, *case.reply(stream, text, **tools))
    assert api.content(answer).text == text and query.identity == other.identity
    assert text in all_text(answer, api.framing)
    rendered = api.render(other, answer)
    if stream and name in ("cohere", "nova"):
        assert rendered is None
    else:
        converted = api.read(other, *rendered)
        assert (converted.form, converted.usage) == (other.form, answer.usage)
        assert api.content(converted) == api.content(answer)


@given(st.dictionaries(st.text(), st.text()))
def test_botocore_reads_our_frames(value):
    buffer = EventStreamBuffer()
    buffer.add_data(frames.frame("metadata", value))
    (event,) = buffer
    assert (event.headers[":event-type"], json.loads(event.payload)) == ("metadata", value)


@pytest.mark.parametrize("case", [CASES["converse"], CASES["bedrock claude"], CASES["nova"], LLAMA])
def test_a_damaged_frame_or_an_exception_is_not_stored(case):
    (api, query), (content_type, body) = case.parse(True), case.reply(True)
    failure = native_apis.frame("throttlingException", {"message": "Slow down"}, "exception")
    assert api.read(query, content_type, body + failure).reason == Reason.ERROR
    for at in range(0, len(body), 13):
        damaged = body[:at] + bytes([body[at] ^ 1]) + body[at + 1 :]
        assert isinstance(api.read(query, content_type, damaged), Unstorable)
