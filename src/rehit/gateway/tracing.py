"""An OpenTelemetry span for each request. It holds no prompt, answer, query string or credential."""

from typing import TYPE_CHECKING

from rehit import __version__
from rehit.core.extras import needs_extra
from rehit.gateway.app import App, Message, Receive, Send
from rehit.pipeline.exchange import header_value
from rehit.pipeline.reply import status
from rehit.protocols.registry import find_api

with needs_extra("tracing", "--tracing"):
    from opentelemetry import propagate, trace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_TRACE_HEADERS = (b"traceparent", b"tracestate")


class Traced:
    """ASGI middleware that records a span for each request.

    Spans go to the tracer provider that the process has set up, or else to OTLP over HTTP.
    """

    def __init__(self, app: App, provider: trace.TracerProvider | None = None) -> None:
        self._app = app
        self._own_provider: TracerProvider | None = None
        if provider is None and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            provider = self._own_provider = _otlp_provider()
        self._tracer = trace.get_tracer("rehit", __version__, provider)

    def close(self) -> None:
        """Sends the spans that are waiting."""
        if self._own_provider is not None:
            self._own_provider.shutdown()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].startswith("/rehit/"):
            return await self._app(scope, receive, send)
        method, headers = scope["method"], scope["headers"]
        api = find_api(method, scope["path"])
        parent = propagate.extract({name.decode(): header_value(headers, name) for name in _TRACE_HEADERS})
        attributes = {"http.request.method": method, "url.path": scope["path"], "url.scheme": scope["scheme"]}
        if api:
            attributes |= {"rehit.api": api.name, "rehit.layer": api.layer}
        name = f"{method} {api.name}" if api else method
        is_complete = False

        async def send_and_note(message: Message) -> None:
            nonlocal is_complete
            if message["type"] == "http.response.start":
                _note_reply(span, message)
            else:
                is_complete = not message.get("more_body")
            await send(message)

        with self._tracer.start_as_current_span(
            name,
            parent,
            trace.SpanKind.SERVER,
            attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                await self._app({**scope, "headers": _propagated(headers)}, receive, send_and_note)
            finally:
                if not is_complete:
                    span.set_status(trace.StatusCode.ERROR, "The reply did not reach its end.")
        return None


def _propagated(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """The upstream's spans become children of this one, if the client is tracing."""
    if not header_value(headers, b"traceparent"):
        return headers
    own: dict[str, str] = {}
    propagate.inject(own)
    parent = own.get("traceparent", "").encode()
    return [(name, parent if name == b"traceparent" and parent else value) for name, value in headers]


def _note_reply(span: trace.Span, start: Message) -> None:
    span.add_event("first byte")
    span.set_attribute("http.response.status_code", start["status"])
    if start["status"] >= 500:
        span.set_status(trace.StatusCode.ERROR)
    if parameters := status.parameters(start["headers"]):
        span.set_attribute("rehit.outcome", parameters.get("fwd", "hit"))
        span.set_attributes({f"rehit.{n}": parameters[n] for n in ("key", "detail") if n in parameters})
        # On a miss, that header is the upstream's own and may hold anything.
        if "hit" in parameters and (similarity := header_value(start["headers"], b"rehit-similarity")):
            span.set_attribute("rehit.similarity", float(similarity))


def _otlp_provider() -> "TracerProvider":
    with needs_extra("tracing", "--tracing"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "rehit"})
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
