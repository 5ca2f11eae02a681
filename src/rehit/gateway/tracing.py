"""An OpenTelemetry span for each request. It holds no prompt, answer, query string or credential."""

from functools import partial
from typing import TYPE_CHECKING

from rehit import __version__
from rehit.core.extras import needs_extra
from rehit.gateway.observing import OnEnd
from rehit.pipeline.exchange import Reply, Request, header_value
from rehit.pipeline.reply import status
from rehit.protocols.registry import find_api

with needs_extra("tracing", "--tracing"):
    from opentelemetry import propagate, trace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_TRACE_HEADERS = (b"traceparent", b"tracestate")


class Tracer:
    """Records a span for each request.

    Spans go to the tracer provider that the process has set up, or else to OTLP over HTTP.
    """

    def __init__(self) -> None:
        is_set_up = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        self._own_provider = None if is_set_up else _otlp_provider()
        self._tracer = trace.get_tracer("rehit", __version__, self._own_provider)

    def close(self) -> None:
        """Sends the spans that are waiting."""
        if self._own_provider is not None:
            self._own_provider.shutdown()

    def on_start(self, request: Request) -> OnEnd:
        method, headers = request.method, request.headers
        api = find_api(method, request.path)
        carried = {name.decode(): header_value(headers, name) for name in _TRACE_HEADERS}
        attributes = {"http.request.method": method, "url.path": request.path, "url.scheme": "http"}
        if api:
            attributes |= {"rehit.api": api.name, "rehit.layer": api.layer}
        span = self._tracer.start_span(
            f"{method} {api.name}" if api else method,
            propagate.extract(carried) if carried["traceparent"] else None,
            trace.SpanKind.SERVER,
            attributes,
        )
        if carried["traceparent"]:  # the upstream's spans become children of this one
            propagate.inject(carried, trace.set_span_in_context(span))
            parent = carried["traceparent"].encode("latin-1")
            request.headers = [(name, parent if name == b"traceparent" else value) for name, value in headers]
        return partial(_end, span)


def _end(span: trace.Span, reply: Reply | None, first_byte_ns: int | None, is_complete: bool) -> None:
    if not is_complete:
        span.set_status(trace.StatusCode.ERROR, "The reply did not reach its end.")
    if reply and span.is_recording():
        attributes: dict[str, str | float] = {"http.response.status_code": reply.status}
        if parameters := status.parameters(reply.headers):
            attributes["rehit.outcome"] = parameters.get("fwd", "hit")
            attributes |= {f"rehit.{n}": parameters[n] for n in ("key", "detail") if n in parameters}
        # On a miss, that header is the upstream's own and may hold anything.
        if "hit" in parameters and (similarity := header_value(reply.headers, b"rehit-similarity")):
            attributes["rehit.similarity"] = float(similarity)
        span.set_attributes(attributes)
        if reply.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.add_event("first byte", timestamp=first_byte_ns)
    span.end()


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
