"""Recorded traffic of real providers."""

import json

from tests.support.gateway import is_hit
from tests.support.provider import Scripted


def test_every_exchange_passes_intact_and_hits_exactly_when_it_is_cacheable(gateway, upstream, shared_data):
    rows = [json.loads(line) for line in (shared_data / "exchanges.jsonl").read_text("utf-8").splitlines()]
    assert rows
    for row in rows:
        name, sent, recorded = row["name"], json.dumps(row["request"]).encode(), row["body"].encode()
        upstream.reset()
        chunks = [recorded[start : start + 777] for start in range(0, len(recorded), 777)]
        upstream.script += [Scripted(chunks, row["status"], row["content_type"])] * 2
        controls = {"rehit-namespace": name, "rehit-sample": "1", "rehit-ttl": "600"}
        first, second = (gateway.post(row["path"], sent, controls) for _ in range(2))

        assert (upstream.calls[0].path, upstream.calls[0].body) == (row["path"], sent), name
        for reply in (first, second):
            assert reply.status_code == row["status"], name
            if "embeddings" in row["path"]:
                assert reply.json() == json.loads(recorded), name
            else:
                assert (reply.headers["content-type"], reply.content) == (row["content_type"], recorded), name
        is_chained = "previous_response_id" in row["request"]  # the labels predate the caching of chains
        is_kept = (row["cacheable"] or is_chained) and row.get("usable", True)
        assert (is_hit(first), is_hit(second)) == (False, is_kept), name
        assert len(upstream.calls) == (1 if is_kept else 2), name
