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
    """One `[[exclude]]` table. It applies when every part that is set matches."""

    pattern: str | None = None  # a regular expression, looked for in the text
    where: Literal["request", "answer", "both"] = "both"
    model: str | None = None  # these three take `*` and `?`
    path: str | None = None
    namespace: str | None = None
    function: str | None = None  # `module:name` or `file.py:name` of a Screen; True keeps it out


class Group(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One `[[groups]]` table: tenants that share answers."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[\w.-]{1,64}$")]
    members: tuple[str, ...]
    private: bool = False  # each member keeps its own cache, with the pool behind it
    contributors: tuple[str, ...] = ()  # with `private`: the members whose answers also enter the pool


class RefreshOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The `[refresh]` table: renewing popular entries before they expire."""

    min_hits: Annotated[int, msgspec.Meta(ge=1)] = (
        10  # an entry is popular after this many hits near its expiry
    )
    ahead: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0  # in this last share of its TTL, renew at once
    tokens_per_hour: Annotated[float, msgspec.Meta(ge=0)] = 100_000  # 0 turns renewal off
    money_per_hour: Annotated[float, msgspec.Meta(ge=0)] | None = None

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
