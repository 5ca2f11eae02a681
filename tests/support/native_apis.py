"""The replies of Gemini, Vertex, Ollama, Bedrock and Cohere, and of the APIs that generate no text.

A chat API calls the request's first tool with `ARGUMENTS`, unless the conversation already holds a result.
Each builder returns a content type and a body: an object, bytes, or a list of chunks.
"""

import base64
import hashlib
import json
import re
import struct
import uuid
import zlib

ARGUMENTS = {"city": "Oslo"}
JSON, SSE, LINES = "application/json", "text/event-stream", "application/x-ndjson"
FRAMES = "application/vnd.amazon.eventstream"


def vector_of(text, dimensions=8):
    """Values that float32 holds exactly."""
    digest = hashlib.shake_128(json.dumps(text).encode()).digest(dimensions)
    return [byte / 256 for byte in digest]


def pieces_of(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def frame(name, value, kind="event"):
    fields = {f":{kind}-type": name, ":content-type": JSON, ":message-type": kind}
    headers = b"".join(
        bytes([len(n)]) + n.encode() + b"\7" + struct.pack(">H", len(v)) + v.encode()
        for n, v in fields.items()
    )
    payload = json.dumps(value | {"p": "abcdefgh"}).encode()
    prelude = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    data = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return data + struct.pack(">I", zlib.crc32(data))


def model_chunks(events):
    """InvokeModel's frames. Bedrock adds its metrics to the last."""
    *earlier, last = events
    metrics = {"inputTokenCount": 10, "outputTokenCount": 5, "invocationLatency": 9, "firstByteLatency": 1}
    events = [*earlier, last | {"amazon-bedrock-invocationMetrics": metrics}]
    return [frame("chunk", {"bytes": base64.b64encode(json.dumps(e).encode()).decode()}) for e in events]


def _named_events(events):
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]


def _tool(request):
    """The name of the tool to call, if any."""
    if re.search(r'"(functionResponse|toolResult|tool_result)"|"role": "tool"', json.dumps(request)):
        return None
    found = re.search(r'"name": "([^"]+)"', json.dumps(request.get("tools") or request.get("toolConfig")))
    return found and found[1]


def _gemini(request, text, path):
    tool, name = _tool(request), uuid.uuid4().hex

    def reply(parts, **ending):
        counts = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
        return {
            "candidates": [{"content": {"parts": parts, "role": "model"}, **ending, "index": 0}],
            "usageMetadata": counts if ending else {"promptTokenCount": 10, "totalTokenCount": 10},
            "modelVersion": re.search(r"([^/]+):\w+", path)[1],
            "responseId": name,
        }

    signature = {"thoughtSignature": base64.b64encode(name.encode()).decode()}
    calls = [{"functionCall": {"name": tool, "args": ARGUMENTS}} | signature] if tool else []
    if ":streamGenerateContent" not in path:
        return JSON, reply([{"text": text}, *calls], finishReason="STOP")
    chunks = [reply([{"text": piece}]) for piece in pieces_of(text)]
    chunks = [json.dumps(chunk) for chunk in (*chunks, reply(calls or [{"text": ""}], finishReason="STOP"))]
    if "alt=sse" in path:
        return SSE, [f"data: {chunk}\r\n\r\n".encode() for chunk in chunks]
    return JSON, [*(f"{',' if at else '['}{chunk}\n".encode() for at, chunk in enumerate(chunks)), b"]"]


def _ollama(request, text, path):
    def line(text, **more):
        said = (
            {"message": {"role": "assistant", "content": text, **more}}
            if "chat" in path
            else {"response": text}
        )
        return {"model": request["model"], "created_at": "2026-01-02T03:04:05.6Z", **said, "done": False}

    ending = {"done": True, "done_reason": "stop", "prompt_eval_count": 10, "eval_count": 5}
    tool = _tool(request)
    calls = {"tool_calls": [{"function": {"name": tool, "arguments": ARGUMENTS}}]} if tool else {}
    if request.get("stream") is False:
        return JSON, line(text, **calls) | ending
    lines = [*map(line, pieces_of(text)), *([line("", **calls)] if calls else []), line("") | ending]
    return LINES, [json.dumps(one).encode() + b"\n" for one in lines]


def _converse(request, text, path):
    tool = _tool(request)
    use = {"toolUseId": f"tooluse_{uuid.uuid4().hex}", "name": tool}
    stop = {"stopReason": "tool_use" if tool else "end_turn"}
    counts = {"usage": {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}, "metrics": {"latencyMs": 9}}
    if not path.endswith("-stream"):
        content = [{"text": text}, *([{"toolUse": use | {"input": ARGUMENTS}}] if tool else [])]
        return JSON, {"output": {"message": {"role": "assistant", "content": content}}} | stop | counts
    events = [("messageStart", {"role": "assistant"})]
    events += [("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": p}}) for p in pieces_of(text)]
    events.append(("contentBlockStop", {"contentBlockIndex": 0}))
    if tool:
        events.append(("contentBlockStart", {"contentBlockIndex": 1, "start": {"toolUse": use}}))
        deltas = ({"toolUse": {"input": piece}} for piece in pieces_of(json.dumps(ARGUMENTS)))
        events += [("contentBlockDelta", {"contentBlockIndex": 1, "delta": delta}) for delta in deltas]
        events.append(("contentBlockStop", {"contentBlockIndex": 1}))
    events += [("messageStop", stop), ("metadata", counts)]
    if "/invoke" in path:
        return FRAMES, model_chunks([{name: event} for name, event in events])
    return FRAMES, [frame(name, event) for name, event in events]


def _claude(request, text, path):
    tool = _tool(request)
    use = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": tool}
    stop = {"stop_reason": "tool_use" if tool else "end_turn", "stop_sequence": None}
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": "claude"}
    message["usage"] = {"input_tokens": 10, "output_tokens": 5}
    if not (request.get("stream") or path.endswith("-stream")):
        calls = [use | {"input": ARGUMENTS}] if tool else []
        return JSON, message | stop | {"content": [{"type": "text", "text": text}, *calls]}
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", text)]
    blocks += (
        [(use | {"input": {}}, "input_json_delta", "partial_json", json.dumps(ARGUMENTS))] if tool else []
    )
    events = [{"type": "message_start", "message": message | dict.fromkeys(stop) | {"content": []}}]
    for index, (block, kind, field, whole) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        deltas = ({"type": kind, field: piece} for piece in pieces_of(whole))
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]
    return (FRAMES, model_chunks(events)) if "/invoke" in path else (SSE, _named_events(events))


def _invoke(request, text, path):
    if "messages" in request:
        return (_claude if "anthropic_version" in request else _converse)(request, text, path)
    if "inputText" in request:
        return JSON, {"embedding": vector_of(request["inputText"]), "inputTextTokenCount": 3}
    ending = {"prompt_token_count": 10, "generation_token_count": 5, "stop_reason": "stop"}
    if not path.endswith("-stream"):
        return JSON, {"generation": text} | ending
    events = [{"generation": piece, "stop_reason": None} for piece in pieces_of(text)]
    return FRAMES, model_chunks([*events, {"generation": ""} | ending])


def _cohere(request, text, path):
    tool, name = _tool(request), str(uuid.uuid4())
    call = {"id": f"call_{name}", "type": "function", "function": {"name": tool, "arguments": ""}}
    counts = {"input_tokens": 10, "output_tokens": 5}
    ending = {"finish_reason": "TOOL_CALL" if tool else "COMPLETE", "usage": {"billed_units": counts}}
    if not request.get("stream"):
        call["function"]["arguments"] = json.dumps(ARGUMENTS)
        message = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        return JSON, {"id": name, "message": message | ({"tool_calls": [call]} if tool else {})} | ending
    said = [
        ("message-start", {"role": "assistant"}),
        ("content-start", {"content": {"type": "text", "text": ""}}),
    ]
    said += [*(("content-delta", {"content": {"text": p}}) for p in pieces_of(text)), ("content-end", {})]
    if tool:
        deltas = ({"tool_calls": {"function": {"arguments": p}}} for p in pieces_of(json.dumps(ARGUMENTS)))
        said += [("tool-call-start", {"tool_calls": call}), *(("tool-call-delta", d) for d in deltas)]
        said.append(("tool-call-end", {}))
    events = [{"type": kind, "id": name, "index": 0, "delta": {"message": message}} for kind, message in said]
    return SSE, [*_named_events([*events, {"type": "message-end", "delta": ending}]), b"data: [DONE]\n\n"]


def _gemini_embeddings(request, text, path):
    texts = [one["content"]["parts"][0]["text"] for one in request["requests"]]
    return JSON, {"embeddings": [{"values": vector_of(one)} for one in texts]}


def _vertex_embeddings(request, text, path):
    statistics = {"token_count": 3, "truncated": False}
    rows = [{"values": vector_of(one["content"]), "statistics": statistics} for one in request["instances"]]
    return JSON, {"predictions": [{"embeddings": row} for row in rows]}


def _ollama_embeddings(request, text, path):
    texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
    rows = [vector_of(one) for one in texts]
    return JSON, {"model": request["model"], "embeddings": rows, "prompt_eval_count": 3 * len(rows)}


def _cohere_embeddings(request, text, path):
    floats = [vector_of(one) for one in request["texts"]]
    by_type = {"float": floats, "int8": [[int(number * 100) for number in row] for row in floats]}
    return JSON, {
        "id": str(uuid.uuid4()),
        "embeddings": {kind: by_type[kind] for kind in request.get("embedding_types") or ["float"]},
        "texts": request["texts"],
        "meta": {"billed_units": {"input_tokens": 3 * len(floats)}},
        "response_type": "embeddings_by_type",
    }


def _rerank(request, text, path):
    scores = vector_of(text, len(request["documents"]))
    return JSON, {"results": [{"index": at, "relevance_score": score} for at, score in enumerate(scores)]}


def _image(request, text, path):
    return JSON, {"created": 1, "data": [{"b64_json": base64.b64encode(text.encode()).decode()}]}


_BUILDERS = {
    r":(generate|streamGenerate)Content": _gemini,
    r":batchEmbedContents": _gemini_embeddings,
    r":embedContent": lambda request, *_: (JSON, {"embedding": {"values": vector_of(request["content"])}}),
    r":predict": _vertex_embeddings,
    r":countTokens": lambda *_: (JSON, {"totalTokens": 10}),
    r"/count-tokens:rawPredict|/count_tokens|/input_tokens": lambda *_: (JSON, {"input_tokens": 10}),
    r":(raw|streamRaw)Predict": _claude,
    r"/api/(chat|generate)": _ollama,
    r"/api/embed": _ollama_embeddings,
    r"/converse(-stream)?": _converse,
    r"/invoke(-with-response-stream)?": _invoke,
    r"/count-tokens": lambda *_: (JSON, {"inputTokens": 10}),
    r"/v2/chat": _cohere,
    r"/v2/embed": _cohere_embeddings,
    r"/rerank": _rerank,
    r"/moderations": lambda _, text, __: (JSON, {"id": text, "model": "m", "results": [{"flagged": False}]}),
    r"/audio/speech": lambda _, text, __: ("audio/mpeg", [piece.encode() for piece in pieces_of(text)]),
    r"/images/generations": _image,
}


def builder_for(path):
    """A function of the request, the text to say, and the path with its query. None for other paths."""
    return next((build for route, build in _BUILDERS.items() if re.search(rf"({route})$", path)), None)
