"""A protocol is its own code and one line of the registry, and nothing else knows which API it has."""

import ast
import json
import re
from pathlib import Path

import pytest

import rehit
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.pipeline.exchange import Reply, Request, header_value, whole_body
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.pipeline import Pipeline
from rehit.protocols import registry
from rehit.protocols.base import Resemblance
from rehit.protocols.conversation import Content
from rehit.protocols.framing import Framing
from rehit.protocols.text import Assembly, TextApi
from rehit.protocols.usable import Choice, Expectations
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from tests.protocols.support import TEXT_APIS, parse

SOURCE = Path(rehit.__file__).parent
# The engine is a server of two of OpenAI's APIs, so it may name them.
EXEMPT = ("protocols/", "engine/openai_api/")


class JsonLines(Framing):
    content_type = "application/x-ndjson"

    def events(self, body):
        return [(b"", line) for line in body.split(b"\n")[:-1]]


class ToyApi(TextApi):
    """Unlike the real APIs, it names the model and streaming in the path, and streams JSON lines."""

    name = "toy"
    route = "/say"
    version_prefix = "/toy/default"
    model_in_path = re.compile(r"/toy/([^/]+)/")
    framing = JsonLines()
    prompt_field = "lines"
    harmless = frozenset({"trace"})
    shapers = {}  # noqa: RUF012

    def serves(self, path):
        return path.removesuffix("-slowly").endswith(self.route)

    def recognises(self, body):
        return Resemblance.DISTINCT if "lines" in body else Resemblance.NONE

    def error_body(self, status, message):
        return json.dumps({"oops": message}).encode()

    def usage(self, counts):
        return Usage(*counts) if counts else None

    def is_ending(self, tail):
        return tail.endswith(b"\n") and b'"usage"' in tail

    def _asks_for_stream(self, fields, path):
        return path.endswith("-slowly")

    def _has_shape(self, fields):
        return "lines" in fields

    def _bypass(self, fields, model):
        return None

    def _assemble(self, events, request):
        pieces = [json.loads(data) for _, data in events]
        reply = {"said": "".join(piece["said"] for piece in pieces), "usage": pieces[-1].get("usage")}
        return Assembly(reply, None if reply["usage"] else Reason.CUT)

    def _fault(self, reply):
        return None if reply["said"] else Reason.EMPTY

    def _stream(self, reply, form):
        return [json.dumps(reply).encode() + b"\n"]

    def _expectations(self, fields):
        return Expectations()

    def _choices(self, reply):
        return [Choice(text=reply["said"])]

    def _content(self, reply):
        return Content(text=reply["said"])

    def _reply(self, query, name, text, created, usage):
        return {"said": text, "usage": [usage.input, usage.output]}


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(registry, "APIS", [*registry.APIS, ToyApi()])
    return registry.api_named("toy")


def test_the_registry_knows_a_new_protocol_from_one_line(toy):
    assert registry.find_api("POST", "/toy/small/say-slowly") is toy
    assert registry.guess_api({"lines": []}) is toy
    assert registry.is_provider_route("/v1/say") and not registry.is_provider_route("/files/../say")
    query = toy.parse(b'{"lines":"Hi"}', {}, path="/toy/small/say-slowly")
    assert (query.model, query.stream, toy.conversation(query).question) == ("small", True, "Hi")


class ToyServer:
    service = "toy"
    num_calls = 0

    async def send(self, call):
        self.num_calls += 1
        body = b'{"said":"Call "}\n{"said":"%d","usage":[3,2]}\n' % self.num_calls
        return Reply(200, [(b"content-type", b"application/x-ndjson")], body)


async def test_the_pipeline_caches_a_new_protocol(toy, tmp_path):
    store, server = open_store(tmp_path, StoreOptions()), ToyServer()
    pipeline = Pipeline(store, PipelineOptions())

    async def post(path, body):
        reply = await pipeline.handle(Request("POST", path, "", [], body), server)
        return header_value(reply.headers, b"content-type"), await whole_body(reply)

    try:
        first = await post("/toy/small/say-slowly", b'{"lines":"Hi","trace":1}')
        assert first[0] == "application/x-ndjson" and b'"1"' in first[1]
        assert await post("/toy/small/say-slowly", b'{"trace":2,"lines":"Hi"}') == first
        assert b'"2"' in (await post("/toy/large/say-slowly", b'{"lines":"Hi"}'))[1]
        assert "oops" in json.loads((await post("/toy/small/say", b"{"))[1])
        assert server.num_calls == 2
    finally:
        await pipeline.aclose()
        store.close()


@pytest.mark.parametrize("name", TEXT_APIS)
def test_an_api_reads_back_the_requests_that_it_writes(name):
    api = registry.api_named(name)
    query = api.parse(json.dumps(api.question_body("m", "Why?")).encode(), {})
    assert (query.model, query.bypass, api.conversation(query).question) == ("m", None, "Why?")
    if api.is_chat:
        query = api.parse(json.dumps(api.follow_up_body(query, "Because.", "And?")).encode(), {})
        conversation = api.conversation(query)
        assert conversation.turns == [("user", "Why?"), ("assistant", "Because.")]
        assert conversation.question == "And?"


def test_an_api_finds_the_end_user_and_the_sampling_settings():
    chat, messages = registry.api_named("chat"), registry.api_named("messages")
    assert chat.end_users({"user": "ann"}) == ["ann"]
    assert messages.end_users({"metadata": {"user_id": "bob"}}) == ["bob"]
    assert messages.end_users({"metadata": "bob"}) == []
    assert chat.sampling(parse("chat", temperature=0, seed=7)) == (0, None, None, 7)


def concrete_mentions(node):
    """The ways in which a piece of syntax can single out one API."""
    if isinstance(node, ast.ImportFrom | ast.Import):
        modules = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
        folders = {type(api).__module__.split(".")[2] for api in registry.APIS}
        return any(f"rehit.protocols.{folder}." in f"{module}." for module in modules for folder in folders)
    if isinstance(node, ast.Compare):
        return any(ast.unparse(side).endswith("api.name") for side in (node.left, *node.comparators))
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("api_named"):
        return isinstance(node.args[0], ast.Constant)
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
        text = node.value if isinstance(node.value, str) else node.value.decode("latin-1")
        is_route = " " not in text and any(api.route in text for api in registry.APIS)  # prose may name one
        return is_route or "event-stream" in text
    return False


def test_no_code_outside_protocols_names_a_concrete_api():
    found = [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if not path.relative_to(SOURCE).as_posix().startswith(EXEMPT)
        for node in ast.walk(ast.parse(path.read_bytes()))
        if concrete_mentions(node)
    ]
    assert found == []
