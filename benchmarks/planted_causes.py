"""A log with five planted causes of misses, and the hit rate that a real pipeline gets on it."""

import asyncio
import json
import random
import tempfile
import tomllib
import uuid
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path

from rehit.pipeline.exchange import Reply, Request, whole_body
from rehit.pipeline.pipeline import Pipeline
from rehit.replay.analysis import ReplayOptions, replay
from rehit.replay.causes.findings import Causes
from rehit.settings.gateway import Settings
from rehit.settings.sources import build
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions

PATH = "/v1/chat/completions"
# Each app has its own questions and one fault. The shares give the order in which the causes should rank.
SHARES = {"timestamp": 0.30, "header": 0.22, "sampled": 0.16, "end-user": 0.11, "keys": 0.07, "none": 0.14}
PLANTED = [kind for kind in SHARES if kind != "none"]
USAGE = {"prompt_tokens": 60, "completion_tokens": 40}


def planted_log(count: int, seed: int = 7) -> list[dict]:
    """One request every ten seconds, with questions drawn at Zipf 1."""
    chance, rows = random.Random(seed), []
    weights = {
        app: list(accumulate(1 / rank for rank in range(1, max(round(count * share / 8), 2))))
        for app, share in SHARES.items()
    }
    for at, app in enumerate(chance.choices(list(SHARES), list(SHARES.values()), k=count)):
        (number,) = chance.choices(range(len(weights[app])), cum_weights=weights[app])
        now = 1_780_000_000 + 10 * at
        system, headers, fields = f"You are the help desk of {app}.", {"authorization": "Bearer sk-one"}, {}
        match app:
            case "timestamp":
                system += f" The time is {datetime.fromtimestamp(now, UTC).isoformat()}. Be brief."
            case "header":
                headers["x-job"] = str(uuid.UUID(int=chance.getrandbits(128)))
            case "sampled":
                fields["temperature"] = 0.7
            case "end-user":
                fields["user"] = f"user-{chance.randrange(count)}"
            case "keys":
                headers["authorization"] = f"Bearer sk-{at // 20}"
        messages = [{"role": "system", "content": system}, {"role": "user", "content": f"Question {number}?"}]
        body = {"model": "gpt-4o-mini", "messages": messages, **fields}
        rows.append({"time": now, "path": PATH, "headers": headers, "body": body, "usage": USAGE})
    return rows


def measure(count: int = 10_000) -> tuple[Causes, float]:
    """What a replay finds in a planted log, and the hit rate of a pipeline that has its fixes."""
    rows = planted_log(count)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        found = replay([path], ReplayOptions(policies=("lru",), max_questions=0)).causes
    return found, serve(rows, found.fixes)[0]


def settings_in(config: str) -> Settings:
    return build(Settings, {}, {}, tomllib.loads(config), "rehit.toml")


class _Model:
    """An upstream that words each answer anew."""

    service = "model"

    async def send(self, call) -> Reply:
        if call.request.method == "GET":  # the gateway checks a new key by asking for the list of models
            has_key = dict(call.request.headers).get(b"authorization", b"").startswith(b"Bearer sk-")
            return Reply(200 if has_key else 401, [(b"content-type", b"application/json")], b'{"data": []}')
        if call.request.body == b"{}":
            return Reply(400, [], b"")
        message = {"role": "assistant", "content": f"Answer {uuid.uuid4()}."}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        body = {"id": "c", "object": "chat.completion", "model": "m", "choices": [choice], "usage": USAGE}
        return Reply(200, [(b"content-type", b"application/json")], json.dumps(body).encode())


def serve(rows: list[dict], config: str, inspect=lambda store, settings: None):
    """Sends the rows through a pipeline on their own clock. Returns its hit rate, and `inspect`'s result."""
    settings, now = settings_in(config), rows[0]["time"]
    options = settings.store_options()
    store_options = StoreOptions(max_bytes=options.max_bytes, eviction=options.eviction, clock=lambda: now)

    async def send_all(store) -> int:
        nonlocal now
        pipeline, model, hits = Pipeline(store, settings.pipeline_options()), _Model(), 0
        for row in rows:
            now, headers = (
                row["time"],
                [(name.encode(), value.encode()) for name, value in row["headers"].items()],
            )
            reply = await pipeline.handle(
                Request("POST", PATH, "", headers, json.dumps(row["body"]).encode()), model
            )
            await whole_body(reply)
            store.flush()  # on the rows' clock, the writer has long caught up by the next request
            hits += dict(reply.headers)[b"cache-status"].startswith(b"rehit; hit")
        await pipeline.aclose()
        return hits

    with open_store("memory", store_options) as store:
        return asyncio.run(send_all(store)) / len(rows), inspect(store, settings)
