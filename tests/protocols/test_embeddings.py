import json
import struct
from base64 import b64encode

import pytest

from rehit.protocols.registry import api_named
from tests.protocols.support import client_of, parse
from tests.support.provider import Scripted

API = api_named("embeddings")


def packed(*numbers):
    return b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


def rows_of(query, *rows, count=None):
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in rows]
    reply = {"data": data, "model": "m-1", "id": "e", "usage": {"prompt_tokens": 6, "total_tokens": 6}}
    return API.read_rows(query, count or len(rows), json.dumps(reply).encode())


def identities(**fields):
    return API.identities(parse("embeddings", **fields))


async def test_ollamas_reply_without_a_row_for_each_input_arrives_as_it_is(rig):
    rig.start().provider.script += [Scripted({"embeddings": []})] * 2
    for _ in range(2):
        outcome, _, body = await rig.post("/api/embed", {"model": "m", "input": ""})
        assert (outcome, json.loads(body)) == ("miss", {"embeddings": []})


async def test_ollamas_vector_of_zeros_is_delivered_and_asked_for_again(rig):
    rig.start().provider.script += [
        Scripted({"embeddings": [[0, 0], [0, 1]]}),
        Scripted({"embeddings": [[1, 0]]}),
    ]
    replies = [(await rig.post("/api/embed", {"model": "m", "input": ["a", "b"]}))[2] for _ in range(2)]
    assert [json.loads(body)["embeddings"] for body in replies] == [[[0, 0], [0, 1]], [[1, 0], [0, 1]]]


def test_only_unseen_inputs_are_asked_for_and_rows_return_in_order():
    query = parse("embeddings", input=["A", "B", "C", "A"], user="u")
    a, b, _, again = API.identities(query)
    assert (a, [b]) == (again, identities(input="B"))
    assert json.loads(API.subset(query, [0, 2])) == query.body | {"input": ["A", "C"]}
    fresh = rows_of(query, (1, [3.0]), (0, [1.0]))
    (stored,) = rows_of(query, (0, packed(2))).vectors
    reply = json.loads(
        API.build(query, [fresh.vectors[0], stored, fresh.vectors[1], fresh.vectors[0]], fresh, tokens=2)
    )
    assert [(row["index"], row["embedding"]) for row in reply["data"]] == [
        (0, [1]),
        (1, [2]),
        (2, [3]),
        (3, [1]),
    ]
    assert (reply["model"], reply["id"], reply["usage"]["total_tokens"]) == ("m-1", "e", 8)


@pytest.mark.parametrize(
    "rows",
    [
        [(0, [1.0])],
        [(0, [1.0]), (0, [2.0])],
        [(0, [1.0]), (2, [2.0])],
        [(0, [1.0]), (1, [])],
        [(0, [1.0]), (1, [None])],
        [(0, [1.0]), (1, [float("nan")])],
        [(0, [1.0]), (1, packed(1, float("nan")))],
        [(0, [1.0]), (1, packed(float("inf")))],
        [(0, [1.0]), (1, [[1.0], [float("nan")]])],
        [(0, [1.0]), (1, "AAAA")],
        [(0, [1.0]), (1, "not base64!")],
    ],
)
def test_a_reply_without_each_row_once_is_unfit(rows):
    assert rows_of(parse("embeddings"), *rows, count=2).reason


def test_each_encoding_comes_from_either():
    floats, base64 = (parse("embeddings", encoding_format=name) for name in ("float", "base64"))
    for sent in ([0.1, -2.5], packed(0.1, -2.5)):
        vectors = rows_of(floats, (0, sent)).vectors
        assert all(map(API.is_vector, vectors))
        assert json.loads(API.build(base64, vectors))["data"][0]["embedding"] == packed(0.1, -2.5)
        for query in (floats, base64):
            reply = client_of("chat", API.build(query, vectors)).embeddings.create(model="m", input="Hi")
            assert reply.data[0].embedding == pytest.approx([0.1, -2.5])
    assert json.loads(API.build(floats, rows_of(floats, (0, [0.1])).vectors))["data"][0]["embedding"] == [0.1]


def test_another_number_type_is_never_read_as_float32():
    assert identities(output_dtype="int8") != identities(output_dtype="int8", encoding_format="base64")
    for encoding, sent in (("float", [1, -2]), ("base64", "Af4=")):
        query = parse("embeddings", output_dtype="int8", encoding_format=encoding)
        assert json.dumps(sent, separators=(",", ":")).encode() in API.build(
            query, rows_of(query, (0, sent)).vectors
        )


def test_token_ids_and_roles():
    assert identities(input=[1, 2, 3]) == identities(input=[[1, 2, 3]]) != identities(input="[1,2,3]")
    assert len(set(identities(input=[[1], [2], [3]]))) == 3
    assert identities(input_type="query") != identities(input_type="document")


def test_tokens_are_shared_by_length():
    assert API.share_tokens(parse("embeddings", input=["a", "skipped", "bbb"]), [0, 2], 9) == [2, 7]


@pytest.mark.parametrize("value", [b"", b"f", b"fabc", b"zabcd", b"j[]", b"\x80\x04K\x01."])
def test_a_foreign_value_is_no_vector(value):
    assert not API.is_vector(value)
