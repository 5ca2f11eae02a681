from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.gateway import cache_status, text_of
from tests.support.provider import Provider, Scripted, chat_reply

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_spans_reach_a_collector_and_hold_no_secrets(start_gateway, provider):
    with Provider() as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        gateway = start_gateway("--upstream", provider.url, "--tracing", env=env)
        key = cache_status(gateway.ask("my secret", {"traceparent": f"00-{TRACE}-{PARENT}-01"}, stream=True))[
            "key"
        ]
        gateway.ask("my secret", stream=True)
        provider.script.append(Scripted({"error": {}}, 500))
        gateway.post("/v1/other?key=sk-query", {})
        gateway.stats()
        gateway.stop()
        bodies = [call.body for call in collector.calls]

    batches = [
        batch for body in bodies for batch in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    miss, hit, failure = spans = [
        span for batch in batches for scope in batch.scope_spans for span in scope.spans
    ]
    attributes = [{pair.key: pair.value.string_value for pair in span.attributes} for span in spans]
    outcomes = [(found["rehit.outcome"], found["rehit.detail"]) for found in attributes]
    assert outcomes == [("miss", "absent"), ("hit", "exact"), ("bypass", "route")]
    assert (hit.name, attributes[1]["rehit.key"]) == ("POST chat", key)
    assert (miss.trace_id.hex(), miss.parent_span_id.hex()) == (TRACE, PARENT)
    assert provider.calls[0].headers["traceparent"] == f"00-{TRACE}-{miss.span_id.hex()}-01"
    assert (miss.status.code, failure.status.code) == (0, 2)
    assert not any(
        secret in b"".join(bodies) for secret in (b"my secret", b"sk-one", b"sk-query", b"answer 1")
    )


def test_an_upstreams_own_similarity_header_fails_no_request(start_gateway, provider):
    with Provider() as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        gateway = start_gateway("--upstream", provider.url, "--tracing", env=env)
        provider.script.append(Scripted(chat_reply("a"), headers={"rehit-similarity": "high"}))
        assert text_of(gateway.ask("Hi")) == "a"
        gateway.stop()
