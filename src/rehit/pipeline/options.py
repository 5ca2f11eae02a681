"""How the pipeline behaves. Durations are seconds."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec

from rehit.core.prices import Price
from rehit.protocols.ignore import IgnoreRule

Samples = Literal["explicit", "all", "shared"]

# Given the request's body and None before it is sent, then the body and the answer's text.
Screen = Callable[[Mapping[str, Any], str | None], bool]


class Exclusion(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A request that matches every given key is not cached."""

    pattern: str | None = None  # a regular expression
    where: Literal["request", "answer", "both"] = "both"  # `pattern` searches the request, the answer or both
    model: str | None = None  # a model pattern
    path: str | None = None  # a path pattern
    namespace: str | None = None  # a namespace pattern
    function: str | None = None  # `module:name` or `file.py:name` of a predicate


class Group(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The tenants in a group share answers."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[\w.-]{1,64}$")]  # the group's name
    members: tuple[str, ...]  # keys as in --client-keys, or `*`
    private: bool = False  # each member keeps its own cache, backed by a shared pool
    contributors: tuple[str, ...] = ()  # with `private`: the members whose answers enter the pool


class RefreshOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Popular entries are renewed before they expire."""

    min_hits: Annotated[int, msgspec.Meta(ge=1)] = 10  # hits near expiry that make an entry popular
    ahead: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0  # renew at once in this last share of the TTL
    tokens_per_hour: Annotated[float, msgspec.Meta(ge=0)] = 100_000  # the token budget; 0 is off
    money_per_hour: Annotated[float, msgspec.Meta(ge=0)] | None = None  # the money budget

    def shared_by(self, workers: int) -> "RefreshOptions":
        """One worker's part of the limits."""
        money = None if self.money_per_hour is None else self.money_per_hour / workers
        return RefreshOptions(self.min_hits, self.ahead, self.tokens_per_hour / workers, money)


class PipelineOptions(msgspec.Struct, frozen=True, kw_only=True):
    ttl: float = 7 * 86_400
    keep_stale: float = 3600  # how long past its TTL an entry stays, for callers who accept stale answers
    max_answer_bytes: int = 32_000_000  # a longer reply is delivered and not stored
    store_requests: bool = True
    prices: Mapping[str, Price] = {}
    exclude: tuple[Exclusion | Screen, ...] = ()
    ignore: tuple[IgnoreRule, ...] = ()
    groups: tuple[Group, ...] = ()
    credential_headers: tuple[str, ...] = ()
    vary_headers: tuple[str, ...] = ()
    recheck_credentials: float = 0  # ask the upstream this often whether a credential still works; 0: never
    leases: bool = False  # collapse identical calls across processes too
    shadow: bool = False
    paid_services: frozenset[str] = frozenset()  # those for which the gateway has its own key
    retire_versions: bool = True
    samples: Samples = "explicit"
    share_users: bool = False
    refresh: RefreshOptions = RefreshOptions()
