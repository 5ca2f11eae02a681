"""The semantic cache's own calls to the upstream, with the credentials of the request that needs them."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec

from rehit.core.counters import Counters, Event
from rehit.core.entry import Layer
from rehit.core.price_list import PriceList
from rehit.core.prices import Price, Usage
from rehit.pipeline.exchange import Call, Request, Upstream, UpstreamError, header_value, whole_body
from rehit.protocols.base import Answer, Api, ParsedRequest
from rehit.protocols.json_text import dumps
from rehit.protocols.per_input import Rows
from rehit.protocols.registry import embeddings_beside
from rehit.protocols.text import TextApi

_BODY_HEADERS = (
    b"content-encoding",
    b"content-length",
    b"content-digest",
    b"idempotency-key",
    b"x-idempotency-key",
)
_EMBED_SECONDS = 5


class UpstreamCalls:
    """Calls a judge model or an embedder through the upstream, and counts what the calls cost."""

    def __init__(self, counters: Counters, prices: Mapping[str, Price]) -> None:
        self._counters, self.prices = counters, PriceList(prices)

    def count(self, purpose: str, model: str, usage: Usage | None) -> None:
        """`purpose` is `saved` for a hit, `audit`, or `helper` for a judge model or an upstream embedder."""
        self._counters.add(f"semantic_{purpose}_tokens", usage.total if usage else 0)
        if (money := self.prices.cost(model, "", usage)) is None:
            self._counters.add(f"semantic_{purpose}_unpriced")
        else:
            self._counters.add(f"semantic_{purpose}_money", money)

    async def ask(
        self, call: Call, upstream: Upstream, model: str, prompt: str, seconds: float
    ) -> tuple[str, Usage | None]:
        """The model's reply, or an empty string, and its usage. It uses the API that the call uses."""
        api, request = call.api, call.request
        assert isinstance(api, TextApi)
        # The caller's path may name a deployment, which need not have its model's name.
        if call.query is not None and model == call.query.model:
            target = api.plain_target(request.path, request.query_string)
        else:
            target = api.question_target(request.path, request.query_string, model)
        fields = api.question_body(model, prompt)
        query, content_type, body = await _send(call, upstream, api, target, fields, seconds)
        answer = api.read(query, content_type, body)
        self._count_own(call, model, answer.usage)
        return (isinstance(answer, Answer) and api.answer_text(answer)) or "", answer.usage

    async def embed(self, call: Call, upstream: Upstream, model: str, texts: list[str]) -> list[Any]:
        assert isinstance(call.api, TextApi)
        path, query_string = call.api.plain_target(call.request.path, call.request.query_string)
        api, path = embeddings_beside(call.api, path, model)
        target, fields = (path, query_string), api.inputs_body(model, texts)
        query, _, body = await _send(call, upstream, api, target, fields, _EMBED_SECONDS)
        rows = api.read_rows(query, len(texts), body)
        self._count_own(call, model, rows.usage)
        if not isinstance(rows, Rows):
            raise UpstreamError(f"{model} gave no vectors ({rows.reason})")
        return [api.numbers(vector) for vector in rows.vectors]

    def _count_own(self, call: Call, model: str, usage: Usage | None) -> None:
        self.count("helper", model, usage)
        self._counters.record(Event.OVERHEAD, Layer.ANSWER, model, "", call.scope, usage, call.began_at)


async def _send(
    call: Call,
    upstream: Upstream,
    api: Api,
    target: tuple[str, str],
    fields: dict[str, Any],
    timeout_seconds: float,
) -> tuple[ParsedRequest, str, bytes]:
    headers = [header for header in call.request.headers if header[0] not in _BODY_HEADERS]
    request = Request("POST", *target, headers, dumps(fields))
    query = api.parse(request.body, {}, path=request.path)
    assert query is not None
    scope = msgspec.structs.replace(call.scope, may_store=False)
    async with asyncio.timeout(timeout_seconds):
        reply = await upstream.send(Call(request, scope, api, query, call.began_at))
        body = await whole_body(reply)
    if reply.status != 200:
        raise UpstreamError(f"the upstream answered {reply.status} for {query.model}")
    return query, header_value(reply.headers, b"content-type"), body
