"""Recorded exchanges with many providers, replayed through the gateway."""

import json
from base64 import b64decode

from tests.support.gateway import cache_status, is_hit
from tests.support.provider import Scripted

# The model called a tool that it was not offered. Keeping that answer would defeat the caller's retry.
UNUSABLE = {"gemini-generateContent-7"}


def test_each_recording_arrives_intact_and_hits_when_it_may(shared_data, provider, start_gateway):
    gateway, wrong = start_gateway("--upstream", provider.url), {}
    for line in (shared_data / "exchanges-more.jsonl").read_text().splitlines():
        row = json.loads(line)
        body = b64decode(row["body_base64"]) if row.get("body_base64") else row["body"].encode()
        chunks = [body[start : start + 997] for start in range(0, len(body), 997)]
        provider.reset()
        provider.script += [Scripted(chunks, row["status"], row["content_type"])] * 2
        headers = row["headers"] | {"rehit-sample": "1", "rehit-ttl": "1h", "rehit-namespace": row["name"]}
        first, second = (gateway.post(row["path"], row["request"], headers) for _ in range(2))
        assert (provider.calls[0].path.replace("%3A", ":"), provider.calls[0].json) == (
            row["path"].replace("%3A", ":"),
            row["request"],
        )
        for reply in (first, second):
            assert reply.content == body or reply.json() == json.loads(body), row["name"]
        if row["cacheable"] is not None and is_hit(second) != (
            row["cacheable"] and row["name"] not in UNUSABLE
        ):
            wrong[row["name"]] = cache_status(second)
    assert wrong == {}
