"""A mock provider on loopback. It counts calls, and answers differently each time."""

import asyncio
import base64
import json
import struct
import threading
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.native_apis import builder_for, pieces_of, vector_of


@dataclass
class Seen:
    method: str
    path: str  # with its query
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Scripted:
    """One reply. A list is sent chunk by chunk; in it, a threading.Event is waited for and a number slept."""

    body: object = b""
    status: int = 200
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)
    gate: threading.Event | None = None  # waited for before the headers
    drop: bool = False  # the connection breaks after the body


def event(data, name=""):
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return (f"event: {name}\n" * bool(name) + f"data: {text}\n\n").encode()


def streamed(chunks, **options):
    return Scripted(list(chunks), content_type="text/event-stream", **options)


USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


def chat_reply(text, model="m", usage=USAGE, finish_reason="stop", **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text, **message},
        "finish_reason": finish_reason,
    }
    return {
        "id": "chat-1",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [choice],
        "usage": usage,
    }


def chat_chunk(delta, finish_reason=None, index=0, model="m"):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return event(
        {"id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": model, "choices": [choice]}
    )


def chat_ending(model="m", usage=None, finish_reason="stop"):
    head = {"id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": model}
    counted = [event({**head, "choices": [], "usage": usage})] if usage else []
    return [chat_chunk({}, finish_reason, model=model), *counted, event("[DONE]")]


def _wants_usage(request):
    return (request.get("stream_options") or {}).get("include_usage")


def _chat(request, text, model):
    if not request.get("stream"):
        return Scripted(chat_reply(text, model))
    deltas = [{"role": "assistant", "content": ""}, *({"content": piece} for piece in pieces_of(text))]
    ending = chat_ending(model, USAGE if _wants_usage(request) else None)
    return streamed([*(chat_chunk(delta, model=model) for delta in deltas), *ending])


def _completion(request, text, model):
    def reply(text, finish_reason):
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}
        return {
            "id": "cmpl-1",
            "object": "text_completion",
            "created": 1,
            "model": model,
            "choices": [choice],
        }

    if not request.get("stream"):
        return Scripted({**reply(text, "stop"), "usage": USAGE})
    counted = [{**reply("", None), "choices": [], "usage": USAGE}] if _wants_usage(request) else []
    return streamed(
        map(
            event, [*(reply(piece, None) for piece in pieces_of(text)), reply("", "stop"), *counted, "[DONE]"]
        )
    )


def _response(request, text, model):
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    done = {"id": "resp_1", "object": "response", "created_at": 1, "model": model, "status": "completed"}
    done |= {"error": None, "output": [item], "usage": usage}
    if not request.get("stream"):
        return Scripted(done)
    where = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    events = [
        ("created", {"response": {**done, "status": "in_progress", "output": [], "usage": None}}),
        ("output_item.added", {"output_index": 0, "item": {**item, "status": "in_progress", "content": []}}),
        ("content_part.added", {**where, "part": {**part, "text": ""}}),
        *(("output_text.delta", {**where, "delta": piece, "logprobs": []}) for piece in pieces_of(text)),
        ("output_text.done", {**where, "text": text, "logprobs": []}),
        ("content_part.done", {**where, "part": part}),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": done}),
    ]
    return streamed(
        event({"type": f"response.{name}", "sequence_number": number, **fields}, f"response.{name}")
        for number, (name, fields) in enumerate(events)
    )


def _message(request, text, model):
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": model, **ending}
    message |= {
        "content": [{"type": "text", "text": text}],
        "usage": {"input_tokens": 10, "output_tokens": 5},
    }
    if not request.get("stream"):
        return Scripted(message)
    opening = {
        **message,
        "content": [],
        "stop_reason": None,
        "usage": {"input_tokens": 10, "output_tokens": 1},
    }
    events = [
        ("message_start", {"message": opening}),
        ("content_block_start", {"index": 0, "content_block": {"type": "text", "text": ""}}),
        *(
            ("content_block_delta", {"index": 0, "delta": {"type": "text_delta", "text": p}})
            for p in pieces_of(text)
        ),
        ("content_block_stop", {"index": 0}),
        ("message_delta", {"delta": ending, "usage": {"output_tokens": 5}}),
        ("message_stop", {}),
    ]
    return streamed(event({"type": name, **fields}, name) for name, fields in events)


def _embeddings(request, _, model):
    inputs = request["input"]
    if isinstance(inputs, str) or isinstance(inputs[0], int):
        inputs = [inputs]
    rows = []
    for index, text in enumerate(inputs):
        vector = vector_of(text, request.get("dimensions", 8))
        if request.get("encoding_format") == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        rows.append({"object": "embedding", "index": index, "embedding": vector})
    usage = {"prompt_tokens": 3 * len(rows), "total_tokens": 3 * len(rows)}
    return Scripted({"object": "list", "data": rows, "model": model, "usage": usage})


_ROUTES = {
    "/chat/completions": _chat,
    "/completions": _completion,
    "/responses": _response,
    "/messages": _message,
    "/embeddings": _embeddings,
}


class Provider:
    """`script` holds the next replies. Without one, the text is `answer(request)`, or else "answer N"."""

    def __init__(self, owned_by="openai"):
        self.owned_by = owned_by  # None while the server is starting
        self.reset()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.url = asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def reset(self):
        self.calls = []
        self.script = deque()
        self.answer = None
        self.version = None  # the model that replies name, if not the one asked for
        self.gate = None  # a threading.Event that every reply waits for
        self.revoked = set()
        self.accepted = None  # the only keys that work, if not all do
        self.abandoned = 0
        self.sent_bytes = 0

    def close(self):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    async def _start(self):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.1, auto_decompress=False
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, request):
        seen = Seen(request.method, request.raw_path, request.headers, await request.read())
        if seen.path.endswith("/models") and seen.headers.get("user-agent", "").startswith("rehit/"):
            models = {"data": [{"id": "m", "owned_by": self.owned_by}]}  # a gateway asks who we are
            return web.json_response(models, status=200 if self.owned_by else 503)
        self.calls.append(seen)
        reply = self.script.popleft() if self.script else self._usual_reply(seen, request.path)
        try:
            await _until(reply.gate or self.gate)
            return await self._send(request, reply)
        except (asyncio.CancelledError, ConnectionError):
            self.abandoned += 1
            raise

    def _usual_reply(self, seen, path):
        key = seen.headers.get("authorization", "").removeprefix("Bearer ")
        if key in self.revoked or (self.accepted is not None and key not in self.accepted):
            return Scripted(
                {"error": {"message": "This key is revoked", "type": "authentication_error"}}, 401
            )
        build = next((build for route, build in _ROUTES.items() if path.endswith(route)), None)
        if build is None and seen.method == "POST" and (native := builder_for(path)):
            return self._native_reply(seen, native)
        if build is None or seen.method != "POST" or "content-encoding" in seen.headers:
            return Scripted({"object": "list", "data": [], "call": len(self.calls)})
        request = seen.json
        if not request:
            return Scripted({"error": {"message": "model is required", "type": "invalid_request_error"}}, 400)
        text = self.answer(request) if self.answer else f"answer {len(self.calls)}"
        return build(request, text, self.version or request.get("model", "m"))

    def _native_reply(self, seen, build):
        if not seen.json:
            return Scripted({"error": "the request is empty"}, 400)
        text = self.answer(seen.json) if self.answer else f"answer {len(self.calls)}"
        content_type, body = build(seen.json, text, seen.path)
        return Scripted(body, content_type=content_type)

    async def _send(self, request, reply):
        headers = {"content-type": reply.content_type, **reply.headers}
        if not isinstance(reply.body, list):
            body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            return web.Response(body=body, status=reply.status, headers=headers)
        response = web.StreamResponse(status=reply.status, headers=headers)
        await response.prepare(request)
        for step in reply.body:
            if isinstance(step, bytes):
                await response.write(step)
                self.sent_bytes += len(step)
            else:
                await (_until(step) if isinstance(step, threading.Event) else asyncio.sleep(step))
        if reply.drop:
            request.transport.close()
        else:
            await response.write_eof()
        return response


async def _until(gate):
    while gate is not None and not gate.is_set():
        await asyncio.sleep(0.002)
