"""Splits each request into what it asks and the parts of its key that a setting could leave out."""

from collections.abc import Iterator
from typing import Any

from blake3 import blake3
from msgspec import Struct

from rehit.core.errors import ConfigError
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.groups import Groups
from rehit.protocols.base import field_at
from rehit.protocols.ignore import IgnoreRule
from rehit.protocols.json_text import dumps
from rehit.protocols.text import TextApi
from rehit.replay.causes.fixes import EVERY_KEY
from rehit.replay.causes.prompts import SystemPrompts
from rehit.replay.costs import CHARS_PER_TOKEN, Prices, shrink_media
from rehit.replay.explain.volatile import names_volatile_field
from rehit.replay.formats import Logged
from rehit.replay.keying import Keyed, tenant_in_groups
from rehit.upstreams.prompt_caching.options import PromptCacheOptions

MAX_REQUESTS = 100_000  # later requests are left out, which bounds time and memory

_WHOLE_SYSTEM_PROMPT = IgnoreRule(pattern="(?s).+")
_SCHEMA_FIELDS = ("response_format", "text", "format", "output_config", "output_format", "generationConfig")
_MAX_PREFIXES = 8  # of one prompt

Part = tuple[str, str]  # a kind of cause, and the name of the header or field if it has one


class Shape(Struct, gc=False):
    """One distinct request. Two share a key if `base`, `system` and `parts` agree."""

    base: int
    system: int  # its number in `SystemPrompts`
    parts: tuple[tuple[Part, int], ...]
    tenant: str
    is_sampled: bool
    obstacle: str  # a route or a reason that no setting can make cacheable
    tokens: float
    money: float | None
    size: float
    prefixes: tuple[tuple[int, int], ...]  # those that the provider could cache: a hash and the tokens
    input_price: float | None  # of one token


class Use(Struct, gc=False):
    shape: int
    time: float | None
    ttl: float | None = None  # the request's own
    may_read: bool = True
    may_store: bool = True


class Trace:
    """The requests of a log or a store, reduced to what the analysis of causes needs."""

    def __init__(self, options: PipelineOptions, prompt_cache: PromptCacheOptions | None) -> None:
        """`prompt_cache` is None if the gateway places breakpoints already."""
        self.options, self.prompt_cache = options, prompt_cache
        self.shapes: list[Shape] = []
        self.uses: list[Use] = []
        self.prompts = SystemPrompts()
        self.num_requests = 0
        self._numbers: dict[int, int] = {}
        self._prices = Prices(options.prices)
        self._with_every_key = Groups((*options.groups, EVERY_KEY))

    @property
    def is_full(self) -> bool:
        return self.num_requests >= MAX_REQUESTS

    def add(self, logged: Logged, keyed: Keyed | None) -> None:
        """`keyed` is None on an uncached route."""
        if self.is_full:
            return
        self.num_requests += 1
        if logged.bypass or (keyed and keyed.request.bypass not in (None, Reason.REMOTE_CONTENT)):
            return
        if keyed is None:
            name = _hash(logged.tenant, logged.path, logged.body)
            use = Use(0, logged.time, may_store=not logged.failed)
        else:
            name, controls = _hash(keyed.key(), keyed.request.is_sampled), keyed.context.controls
            may_store = keyed.request.scope.may_store and not logged.failed
            use = Use(0, logged.time, controls.ttl, not controls.no_cache, may_store)
        use.shape = self._numbers.setdefault(name, len(self.shapes))
        if use.shape == len(self.shapes):
            self.shapes.append(self._shape(logged, keyed) if keyed else _uncached(logged, name))
        self.uses.append(use)

    def _shape(self, logged: Logged, keyed: Keyed) -> Shape:
        api, query, request, headers = keyed.api, keyed.query, keyed.request, keyed.context.unknown_headers
        parts: dict[Part, object] = {
            ("header", name): value for name, value in headers.items() if _may_ignore(name)
        }
        kept_headers = {name: value for name, value in headers.items() if ("header", name) not in parts}
        fields = [name for name in _volatile_fields(query.canonical) if name != api.prompt_field]
        parts |= {("field", name): field_at(query.canonical, name) for name in fields}
        if request.user:
            parts["end-user", ""] = request.user
        sample = request.sample
        if keyed.context.controls.sample is None and sample > 1:  # its run has numbered it
            parts["sampled", ""], sample = sample, 1
        pooled = tenant_in_groups(self._with_every_key, keyed.tenant)
        if pooled != keyed.tenant:
            parts["keys", ""] = keyed.tenant

        system = ""
        if isinstance(api, TextApi) and (api.is_chat or api.system_field):
            system = api.conversation(query).system
        rules = [IgnoreRule(field=name) for name in fields] + [_WHOLE_SYSTEM_PROMPT] * bool(system)
        identity = keyed.identity_under([*self.options.ignore, *rules]) if rules else query.identity
        scope = pooled, keyed.context.scope.namespace, api.name, keyed.context.address
        usage = logged.usage or Usage(
            len(shrink_media(logged.body.decode(errors="replace"))) // CHARS_PER_TOKEN
        )
        price = self._prices.price(query.model)
        return Shape(
            base=_hash(*scope, sample, kept_headers, identity),
            system=self.prompts.number_of(system),
            parts=tuple((part, _hash(value)) for part, value in parts.items()),
            tenant=keyed.tenant,
            is_sampled=request.is_sampled,
            obstacle=request.bypass or "",
            tokens=usage.total,
            money=self._prices.money(logged, query.model, usage),
            size=logged.entry_bytes,
            prefixes=self._prefixes(logged, keyed, usage),
            input_price=price.of(Usage(input=1)) if price else None,
        )

    def _prefixes(self, logged: Logged, keyed: Keyed, usage: Usage) -> tuple[tuple[int, int], ...]:
        api, model = keyed.api, keyed.query.model
        is_marked = usage.total > usage.input + usage.output or b'"cache_control"' in logged.body
        if not (self.prompt_cache and isinstance(api, TextApi) and api.needs_breakpoints) or is_marked:
            return ()
        min_tokens, segments = self.prompt_cache.min_tokens_of(model), api.prefix(keyed.query)
        lengths = [len(shrink_media(segment.text)) for segment in segments]
        tokens_per_char = usage.input / max(sum(lengths), 1)
        prefixes, name, chars = [], _hash(keyed.tenant, model), 0
        for segment, length in zip(segments, lengths, strict=True):
            name, chars = _hash(name, segment.role, segment.text), chars + length
            if (tokens := round(chars * tokens_per_char)) >= min_tokens:
                prefixes.append((name, tokens))
        return tuple(prefixes[:2] + prefixes[2:][2 - _MAX_PREFIXES :])


def _uncached(logged: Logged, name: int) -> Shape:
    tokens = logged.usage.total if logged.usage else len(logged.body) // CHARS_PER_TOKEN
    route = logged.path.partition("?")[0]
    return Shape(name, 0, (), logged.tenant, False, route, tokens, logged.cost or None, 0, (), None)


def _volatile_fields(fields: dict[str, Any], parent: str = "") -> Iterator[str]:
    for name, value in fields.items():
        if isinstance(value, dict):
            if name not in _SCHEMA_FIELDS and "schema" not in name.lower() and parent.count(".") < 2:
                yield from _volatile_fields(value, f"{parent}{name}.")
        elif "." not in name and names_volatile_field(name):
            yield parent + name


def _may_ignore(header: str) -> bool:
    """In a rule, `*` would be a wildcard, and some names are refused."""
    try:
        return "*" not in header and bool(IgnoreRule(header=header))
    except ConfigError:
        return False


def _hash(*values: object) -> int:
    hasher = blake3()
    for value in values:
        hasher.update(value if isinstance(value, bytes) else dumps([value]))
    return int.from_bytes(hasher.digest(7))
