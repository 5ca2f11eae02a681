"""One request for each of the providers' own APIs, and the mock's reply to it."""

import json

from rehit.protocols.registry import find_api
from tests.support.native_apis import builder_for

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
VERTEX = "/v1/projects/p/locations/global/publishers"


class Case:
    """A chat API: where its plain and streamed requests go, and how they are written."""

    def __init__(self, plain, streamed, turns, tools, stream_field=False, **fields):
        self.paths, self._turns, self.tools = {False: plain, True: streamed}, turns, tools
        self._stream_field, self._fields = stream_field, fields

    def body(self, stream=False, question="Hi", **fields):
        flag = {"stream": stream} if self._stream_field else {}
        return self._fields | self._turns(question) | flag | fields

    def parse(self, stream=False, ignore=(), **fields):
        return parse(self.paths[stream], self.body(stream, **fields), ignore)

    def reply(self, stream=False, text="Héllo there", **fields):
        path = self.paths[stream]
        content_type, body = builder_for(path.partition("?")[0])(self.body(stream, **fields), text, path)
        return content_type, b"".join(body) if isinstance(body, list) else json.dumps(body).encode()


def parse(target, fields, ignore=()):
    (path, _, query_string), body = target.partition("?"), json.dumps(fields).encode()
    api = find_api("POST", path, body)
    return api, api.parse(body, {}, ignore, path, query_string)


def _messages(question):
    return {"messages": [{"role": "user", "content": question}]}


def _blocks(question):
    return {"messages": [{"role": "user", "content": [{"text": question}]}]}


def _contents(question):
    return {"contents": [{"role": "user", "parts": [{"text": question}]}]}


_GOOGLE_TOOLS = {"tools": [{"functionDeclarations": [{"name": "weather", "parametersJsonSchema": SCHEMA}]}]}
_BEDROCK_TOOLS = {
    "toolConfig": {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]}
}
_CLAUDE_TOOLS = {"tools": [{"name": "weather", "input_schema": SCHEMA}]}
_CLAUDE = {"anthropic_version": "any", "max_tokens": 99}
_GEMINI, _INVOKE = "/v1beta/models/m:", "/invoke-with-response-stream"

CASES = {
    "gemini": Case(
        f"{_GEMINI}generateContent", f"{_GEMINI}streamGenerateContent?alt=sse", _contents, _GOOGLE_TOOLS
    ),
    "vertex array": Case(
        f"{VERTEX}/google/models/m:generateContent",
        f"{VERTEX}/google/models/m:streamGenerateContent",
        _contents,
        _GOOGLE_TOOLS,
    ),
    "vertex claude": Case(
        f"{VERTEX}/anthropic/models/m:rawPredict",
        f"{VERTEX}/anthropic/models/m:streamRawPredict",
        _messages,
        _CLAUDE_TOOLS,
        stream_field=True,
        **_CLAUDE,
    ),
    "ollama": Case("/api/chat", "/api/chat", _messages, {"tools": FUNCTIONS}, stream_field=True, model="m"),
    "converse": Case("/model/m/converse", "/model/m/converse-stream", _blocks, _BEDROCK_TOOLS),
    "bedrock claude": Case("/model/m/invoke", f"/model/m{_INVOKE}", _messages, _CLAUDE_TOOLS, **_CLAUDE),
    "nova": Case("/model/amazon.nova/invoke", f"/model/amazon.nova{_INVOKE}", _blocks, _BEDROCK_TOOLS),
    "cohere": Case("/v2/chat", "/v2/chat", _messages, {"tools": FUNCTIONS}, stream_field=True, model="m"),
}
LLAMA = Case("/model/meta.llama/invoke", f"/model/meta.llama{_INVOKE}", lambda text: {"prompt": text}, {})
GENERATE = Case(
    "/api/generate", "/api/generate", lambda text: {"prompt": text}, {}, stream_field=True, model="m"
)
