"""Every setting of `rehit serve`."""

from typing import Annotated, Literal

import msgspec

from rehit.core.units import parse_size
from rehit.engine.options import EngineOptions
from rehit.settings.cache import CacheSettings
from rehit.settings.sources import Duration, Flag, Size
from rehit.upstreams.prompt_caching.options import PromptCacheOptions
from rehit.upstreams.routing.options import HealthOptions

_ENGINE = EngineOptions()
_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Prefix = Annotated[str, msgspec.Meta(pattern=r"^(/?(?!rehit(/|$))[\w.-]+(/[\w.-]+)*/?)?$")]


class Service(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A request goes to the first upstream service that matches it."""

    upstream: str | tuple[str, ...]  # as --upstream
    name: str = ""  # as --service
    prefix: _Prefix = ""  # a path prefix to match and strip
    paths: tuple[str, ...] = ("*",)  # path patterns
    models: tuple[str, ...] = ("*",)  # model patterns
    client: Literal["any", "openai", "anthropic"] = "any"  # any, openai or anthropic
    key: str = ""  # as --upstream-key
    key_header: str = "authorization"  # as --upstream-key-header


class Settings(CacheSettings, frozen=True, kw_only=True):
    """Configures the gateway: the shared cache settings, plus upstreams, access and the server."""

    upstream: Annotated[
        tuple[str, ...],
        Flag(
            "URL",
            "a URL, or openai, anthropic, gemini, ollama, cohere, bedrock or openrouter; repeat for replicas",
        ),
    ] = ()
    service: Annotated[str, Flag("NAME", "the upstream's name in cache keys (its URL)")] = ""
    services: tuple[Service, ...] = ()
    host: Annotated[str, Flag("HOST", "the address to listen on (127.0.0.1)")] = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=0, le=65535), Flag("PORT", "the port to listen on (8484)")] = 8484
    workers: Annotated[_Positive, Flag("N", "processes that share the port and the store (1)")] = 1
    verbose: Annotated[bool, Flag("", "log one line for each request")] = False
    log_format: Annotated[Literal["text", "json"], Flag("FORMAT", "text or json (text)")] = "text"
    max_body: Annotated[Size, Flag("SIZE", "the largest request on a cached route (64MB)")] = 64 * 10**6
    upstream_timeout: Annotated[Duration, Flag("TIME", "the longest silence from the upstream (10m)")] = 600
    routing: Annotated[
        Literal["cache-aware", "round-robin", "least-loaded"],
        Flag("POLICY", "among replicas: cache-aware, round-robin or least-loaded (cache-aware)"),
    ] = "cache-aware"
    health_check: HealthOptions = HealthOptions()
    prompt_cache: PromptCacheOptions = PromptCacheOptions()
    prompt_caching: Annotated[
        Literal["off", "auto"], Flag("MODE", "`auto` places the provider's prompt cache breakpoints (off)")
    ] = "off"
    shadow: Annotated[bool, Flag("", "forward everything, and count what would have hit")] = False
    offline: Annotated[bool, Flag("", "send nothing upstream, and refuse misses")] = False
    cassette: Annotated[str, Flag("DIR", "for `rehit run`: keep answers as files in this folder")] = ""
    record: Annotated[str, Flag("FILE", "log requests for `rehit replay`")] = ""
    tracing: Annotated[bool, Flag("", "send OpenTelemetry spans")] = False

    upstream_key: Annotated[
        str,
        Flag(
            "KEY",
            "the gateway's own API key, best as env:NAME; `aws` signs with AWS credentials",
        ),
    ] = ""
    upstream_key_header: Annotated[str, Flag("NAME", "the header for --upstream-key (authorization)")] = (
        "authorization"
    )
    client_keys: Annotated[
        tuple[str, ...],
        Flag("KEY", "accepted client keys: literal, env:NAME or sha256:DIGEST"),
    ] = ()
    allowed_hosts: Annotated[
        tuple[str, ...], Flag("NAME", "with --upstream-key: the gateway's host names")
    ] = ()
    recheck_credentials: Annotated[
        Duration, Flag("TIME", "how often API keys are rechecked; 0 is never (10m)")
    ] = 600

    model: Annotated[str, Flag("NAME", "a Hugging Face name or folder to serve")] = ""
    context: Annotated[
        tuple[str, ...], Flag("FILE", "documents that the model reads once and answers from")
    ] = ()
    kv: Annotated[str, Flag("FORMAT", "KV page format: auto for 16 bits, int8 or int4 (auto)")] = _ENGINE.kv
    weights: Annotated[str, Flag("FORMAT", "int8, or auto for unchanged (auto)")] = _ENGINE.weights
    backend: Annotated[str, Flag("NAME", "auto, numba or torch (auto)")] = _ENGINE.backend
    device: Annotated[str, Flag("NAME", "a torch device (cpu)")] = _ENGINE.device
    threads: Annotated[int, Flag("N", "the engine's threads (one per core)")] = _ENGINE.threads
    pool_size: Annotated[
        int | None,
        parse_size,
        Flag("SIZE", "memory for KV pages (one whole context, at least 1GB)"),
    ] = None
    draft: Annotated[bool, Flag("", "speculative decoding from the prompt and earlier answers (on)")] = True
    max_batch: Annotated[int, Flag("N", "sequences that run at once ({default})")] = _ENGINE.max_batch
    max_queue: Annotated[int, Flag("N", "requests that may wait ({default})")] = _ENGINE.max_queue
    prefill_chunk: Annotated[int, Flag("N", "prompt tokens in one step ({default})")] = _ENGINE.prefill_chunk
    tensor_parallel: Annotated[int, Flag("N", "processes that divide each layer's heads (1)")] = 1
    pipeline_parallel: Annotated[int, Flag("N", "processes that divide the layers (1)")] = 1
    offload: Annotated[str, Flag("FORM", "kv, or hybrid to store some pages as layer inputs (kv)")] = (
        _ENGINE.offload
    )
    prune: Annotated[str | None, Flag("METHOD", "a lossy method for dropping KV pages")] = None
    keep: Annotated[float, Flag("SHARE", "how much of a prompt --prune keeps ({default})")] = _ENGINE.keep

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**self._shared_with(EngineOptions))

    def all_services(self) -> tuple[Service, ...]:
        """`--upstream` comes last, and takes what no table does."""
        if not self.upstream:
            return self.services
        fallback = Service(
            self.upstream, self.service, key=self.upstream_key, key_header=self.upstream_key_header
        )
        return (*self.services, fallback)
