"""Which request headers cannot change an answer. Every other header counts in the key, like a body field."""

import re

_HARMLESS_NAMES = frozenset(
    (
        # HTTP itself
        "accept accept-charset accept-encoding accept-language cache-control connection content-digest "
        "content-length content-md5 content-type date early-data expect from host http2-settings keep-alive "
        "max-forwards pragma priority proxy-connection te trailer transfer-encoding upgrade user-agent via "
        # browsers
        "dnt origin referer save-data upgrade-insecure-requests x-requested-with postman-token "
        "anthropic-dangerous-direct-browser-access "
        # SDKs and the apps that name themselves
        "http-referer x-title x-app x-app-name x-app-version x-client-name x-client-version x-source "
        "x-client-type x-sdk-name x-sdk-version x-user-agent originator version editor-version "
        "editor-plugin-version x-goog-api-client x-server-timeout x-ms-useragent x-amz-user-agent "
        "x-amz-date x-amz-content-sha256 x-claude-code-session-id x-openrouter-title "
        "x-openrouter-categories x-openai-client-user-agent request-source helicone-session-id "
        "helicone-session-name helicone-session-path "
        # proxies, load balancers and service meshes
        "forwarded cdn-loop true-client-ip x-client-ip x-cluster-client-ip x-real-ip x-scheme x-varnish "
        "x-forwarded-for x-forwarded-host x-forwarded-port x-forwarded-prefix x-forwarded-proto "
        "x-forwarded-protocol x-forwarded-scheme x-forwarded-server x-forwarded-ssl x-forwarded-path "
        "x-forwarded-uri x-forwarded-method x-forwarded-tlsversion x-original-forwarded-for x-original-host "
        "x-original-uri x-original-url x-nginx-proxy x-request-start x-queue-start x-timer connect-time "
        "total-route-time cf-connecting-ip cf-connecting-ipv6 cf-ew-via cf-ipcountry cf-ray cf-visitor "
        "cf-warp-tag-id cf-worker x-amz-cf-id x-arr-log-id x-arr-ssl x-azure-clientip x-azure-fdid "
        "x-azure-ref x-azure-requestchain x-azure-socketip x-fd-healthprobe x-vercel-id l5d-dst-canonical "
        "x-envoy-attempt-count x-envoy-decorator-operation x-envoy-expected-rq-timeout-ms x-envoy-internal "
        "x-envoy-external-address x-envoy-original-path x-envoy-peer-metadata x-envoy-peer-metadata-id "
        "x-envoy-is-timeout-retry "
        # tracing
        "b3 newrelic sw8 sw8-x x-dynatrace x-ot-span-context request-context singularityheader "
        "x-client-request-time x-timestamp x-nonce "
    ).split()
)
_HARMLESS_PREFIXES = tuple(
    (
        "x-stainless- x-fern- amz-sdk- sec- fly- fastly- cloudfront- x-vercel-ip- x-appengine-city "
        "x-b3- x-datadog- x-instana- x-newrelic- elastic-apm- ot-tracer- uberctx- l5d-ctx- pinpoint- "
        "repeatability- langsmith- langfuse-trace helicone-property-"
    ).split()
)
_PER_CALL = re.compile(
    r"(^|[-_])(trace(id|key|parent|state)?|tracing|span(id)?|baggage|correlation(id)?|idempoten\w*|retry|retries"
    r"|attempts?|req(uest)?[-_]?(id|key|uuid)|timeout(-ms)?)($|[-_])"
)
# These look like tracing or transport, and yet ask for more in the answer or prove who is calling.
_COUNTS_ANYWAY = re.compile(r"bedrock|guardrail|api[-_]?key|secret|authoriz")


def is_harmless(name: str) -> bool:
    """Takes a lower-case name. A harmless header names no tenant either, though its name may hold `key`."""
    if name in _HARMLESS_NAMES:
        return True
    looks_harmless = name.startswith(_HARMLESS_PREFIXES) or _PER_CALL.search(name) is not None
    return looks_harmless and not _COUNTS_ANYWAY.search(name)
