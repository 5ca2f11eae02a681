"""Gets the usage of a stream whose client did not ask for it, so that its entry knows what it saves."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec.structs import replace

from rehit.pipeline.background import run_sized
from rehit.pipeline.exchange import Chunks, Reply, header_value, is_inference_server, whole_body
from rehit.pipeline.request.state import RequestState
from rehit.protocols.framing import StreamFilter
from rehit.protocols.json_text import dumps


async def send_asking_for_usage(state: RequestState) -> tuple[Reply, StreamFilter | None]:
    """The reply that the client's own request would get, and the filter that holds back the usage, if any."""
    call, upstream = state.call, state.upstream
    asking = state.request.api.usage_request(
        state.query, upstream.service, call.request.query_string, is_inference_server(upstream)
    )
    if asking is None:
        return await upstream.send(call), None
    fields, usage_filter = asking
    body = await run_sized(len(call.request.body), dumps, fields)
    request, query = replace(call.request, body=body), replace(state.query, body=fields)
    reply = await upstream.send(replace(call, request=request, query=query))
    if reply.status == 400:
        reply.body = await whole_body(reply)
        return await upstream.send(call) if usage_filter.is_refusal(reply.body) else reply, None
    if not state.request.api.is_stream(header_value(reply.headers, b"content-type")):
        return reply, None
    if isinstance(reply.body, bytes):
        reply.body = usage_filter.feed(reply.body) + usage_filter.flush()
    else:
        reply.body = _Filtered(reply.body, usage_filter)
    return reply, usage_filter


@dataclass
class _Filtered:
    _chunks: Chunks
    _filter: StreamFilter

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._chunks:
            if passed := self._filter.feed(chunk):
                yield passed
        if rest := self._filter.flush():
            yield rest

    async def aclose(self) -> None:
        await self._chunks.aclose()
