import json

import pytest

from rehit.protocols.base import BadRequest
from rehit.protocols.registry import api_named

API = api_named("kserve")
LENGTH = "inference-header-content-length"


def parse(data=(1, 2), binary=None, tensor=None, **fields):
    given = {"data": data} if binary is None else {"parameters": {"binary_data_size": len(binary)}}
    inputs = [{"name": "x", "shape": [2], "datatype": "FP32"} | given | (tensor or {})]
    text = json.dumps(fields | {"inputs": inputs}).encode()
    return API.parse(text + (binary or b""), {} if binary is None else {LENGTH: str(len(text))})


def binary_reply(data, padding=b""):
    outputs = [{"name": "é", "parameters": {"binary_data_size": 3}}]
    return json.dumps({"id": "first", "outputs": outputs}, ensure_ascii=False).encode() + padding + data


def test_what_counts():
    long = [0.123456789] * 500
    queries = [
        parse(),
        parse((1, 3)),
        parse(long),
        parse([*long[1:], 1]),
        parse(binary=b"ab"),
        parse(binary=b"ac"),
    ]
    queries += [parse(tensor={"shape": [1, 2]}), parse(outputs=[{"name": "y"}]), parse(parameters={"k": 1})]
    queries += [
        parse([float("nan")]),
        parse([None]),
        *(API.parse(body, {LENGTH: "0"}) for body in (b"ab", b"ac")),
    ]
    assert len({query.identity for query in queries}) == len(queries)
    assert not any(query.bypass for query in queries)
    for given in ({}, {"data": long}, {"binary": b"ab"}):
        assert (
            parse(**given).identity
            == parse(**given, id="7", parameters={"priority": 1, "timeout": 5}).identity
        )


def test_state_bypasses():
    assert parse(parameters={"sequence_id": 4}).bypass == "stateful"
    assert parse(parameters={"sequence_id": 0, "sequence_start": False}).bypass is None
    assert parse(outputs=[{"parameters": {"shared_memory_region": "r"}}]).bypass == "stateful"


@pytest.mark.parametrize("length", ["x", "-1", "99"])
def test_a_wrong_header_length_is_named(length):
    with pytest.raises(BadRequest, match="Inference-Header-Content-Length"):
        API.parse(b"{}", {LENGTH: length})


@pytest.mark.parametrize("padding", [b"", b" \n"])
@pytest.mark.parametrize("request_id", ["first", "a longer one", ""])
def test_a_hit_carries_the_new_id(padding, request_id):
    answer = API.read(parse(id="first"), "", binary_reply(b" }\xff", padding))
    content_type, body = API.render(parse(id=request_id), answer)
    length = int(dict(API.reply_headers(content_type, body))[LENGTH.encode()])
    assert (json.loads(body[:length])["id"], body[length:]) == (request_id, b" }\xff")


@pytest.mark.parametrize(
    "body",
    [
        binary_reply(b"ab"),
        binary_reply(b"abcd"),
        b'{"error":"no"}',
        b'{"outputs":[]}',
        b'{"outputs":[{}]}',
        b"",
    ],
)
def test_unfit_replies(body):
    assert API.read(parse(), "", body).reason
