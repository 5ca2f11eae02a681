import base64
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gateway import cache_status, is_hit, wait_for
from tests.support.provider import Scripted, vector_of


def embed(gateway, inputs, headers=None, **fields):
    return gateway.post("/v1/embeddings", {"model": "m", "input": inputs, **fields}, headers)


def vectors(reply):
    rows = reply.json()["data"]
    assert [row["index"] for row in rows] == list(range(len(rows)))
    return [row["embedding"] for row in rows]


def rows_reply(*rows):
    data = [{"object": "embedding", "index": index, "embedding": vector_of(text)} for index, text in rows]
    return Scripted(
        {"object": "list", "data": data, "model": "m", "usage": {"prompt_tokens": 2, "total_tokens": 2}}
    )


def test_only_unseen_inputs_go_upstream_once_each(gateway, upstream):
    embed(gateway, "B")
    reply = embed(gateway, list("ABCA"))
    assert upstream.calls[1].json["input"] == ["A", "C"]
    assert vectors(reply) == [vector_of(text) for text in "ABCA"]
    assert cache_status(reply)["fwd"] == "partial"
    assert is_hit(embed(gateway, list("CBA")))


def test_rows_are_read_by_their_index(gateway, upstream):
    upstream.script.append(rows_reply((1, "B"), (0, "A")))
    assert vectors(embed(gateway, ["A", "B"])) == [vector_of("A"), vector_of("B")]
    assert vectors(embed(gateway, "A")) == [vector_of("A")]
    assert len(upstream.calls) == 1


def test_a_reply_short_of_rows_is_an_error_and_stores_nothing(gateway, upstream):
    upstream.script.append(rows_reply((0, "A")))
    assert embed(gateway, ["A", "B"]).status_code == 502
    assert gateway.stats()["entries"] == 0


def test_each_reply_has_the_encoding_and_length_asked_for(gateway, upstream):
    assert vectors(embed(gateway, "A")) == [vector_of("A")]
    packed = embed(gateway, "A", encoding_format="base64")
    assert is_hit(packed)
    assert list(struct.unpack("<8f", base64.b64decode(vectors(packed)[0]))) == vector_of("A")
    assert vectors(embed(gateway, "A", dimensions=256)) == [vector_of("A", 256)]


def test_token_ids_are_one_input_and_lists_of_them_several(gateway, upstream):
    assert len(vectors(embed(gateway, [1, 2, 3]))) == 1
    assert len(vectors(embed(gateway, [[1], [2], [3]]))) == 3
    assert is_hit(embed(gateway, [[1, 2, 3]]))


def test_an_upstream_error_passes_through(gateway, upstream):
    embed(gateway, "A")
    upstream.script.append(Scripted({"error": {"message": "slow down"}}, 429, headers={"retry-after": "7"}))
    reply = embed(gateway, ["A", "B"])
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "7")


def test_overlapping_batches_in_flight_share_their_inputs(gateway, upstream):
    upstream.gate = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(embed, gateway, ["A", "B"])
        wait_for(lambda: upstream.calls)
        second = pool.submit(embed, gateway, ["B", "C"])
        threading.Timer(0.2, upstream.gate.set).start()
    assert vectors(first.result()) + vectors(second.result()) == [vector_of(text) for text in "ABBC"]
    assert [call.json["input"] for call in upstream.calls] == [["A", "B"], ["C"]]


def test_controls_apply_to_each_input(gateway, upstream):
    embed(gateway, "A", {"cache-control": "no-store"})
    assert embed(gateway, "A", {"cache-control": "only-if-cached"}).status_code == 504
    embed(gateway, ["A", "B"])
    assert cache_status(embed(gateway, "A", {"cache-control": "no-cache"}))["fwd"] == "request"
    assert is_hit(embed(gateway, "B", {"rehit-tags": "doc"}))
    assert gateway.purge(tag="doc") == 1
    assert len(upstream.calls) == 3


def test_one_reply_never_mixes_two_versions_of_a_model(gateway, upstream):
    upstream.version = "v1"
    embed(gateway, "A", model="alias")
    upstream.version = "v2"
    embed(gateway, ["A", "B"], model="alias")
    assert [call.json["input"] for call in upstream.calls[1:]] == [["B"], ["A"]]
    assert is_hit(embed(gateway, ["A", "B"], model="alias"))


def test_only_the_misses_of_a_batch_count_as_spend(gateway, upstream):
    embed(gateway, "A")
    before = gateway.stats()
    embed(gateway, ["A", "B", "C"])
    after = gateway.stats()
    assert [after[name] - before[name] for name in ("tokens_spent", "tokens_saved")] == [6, 3]
    assert after["money_spent"] - before["money_spent"] == pytest.approx(6 * 500 / 1e6)


def test_a_reply_of_another_shape_is_relayed(gateway, upstream):
    upstream.script.append(Scripted({"embeddings": [[1.0]]}))
    assert embed(gateway, "A").json() == {"embeddings": [[1.0]]}


def test_an_overflowed_vector_is_delivered_and_not_stored_even_in_a_partly_stored_batch(gateway, upstream):
    embed(gateway, "A")
    nan = base64.b64encode(struct.pack("<f", float("nan"))).decode()
    for count in (1, 2):
        upstream.script.append(Scripted({"data": [{"index": i, "embedding": nan} for i in range(count)]}))
    assert vectors(embed(gateway, ["A", "B"], encoding_format="base64")) == [nan, nan]
    assert [call.json["input"] for call in upstream.calls[1:]] == [["B"], ["A", "B"]]
    assert vectors(embed(gateway, "B")) == [vector_of("B")]


def test_a_batch_that_would_repeat_a_long_field_for_each_input_bypasses(gateway, upstream):
    reply = embed(gateway, list(map(str, range(200))), instruction="x" * 100_000)
    assert (cache_status(reply)["detail"], len(vectors(reply))) == ("too-large", 200)
