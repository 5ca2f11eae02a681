"""The request headers with which a caller steers the cache."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from rehit.core.entry import INTERNAL_TAG, Entry
from rehit.core.errors import ConfigError
from rehit.core.units import parse_ttl
from rehit.protocols.base import BadRequest

MAX_TAGS = 64
MAX_LABEL_CHARS = 256
_MAX_SECONDS = 2**31

_HEADERS = (
    "Rehit-TTL",
    "Rehit-Tags",
    "Rehit-Namespace",
    "Rehit-Sample",
    "Rehit-Run",
    "Rehit-Match",
    "Rehit-Max-Error",
)
_KNOWN = {name.lower() for name in _HEADERS}
_FLAGS = ("no-store", "no-cache", "only-if-cached")
_TIMED = ("max-age", "min-fresh", "max-stale", "stale-while-revalidate", "stale-if-error")


class Controls(msgspec.Struct, frozen=True, kw_only=True):
    no_store: bool = False
    no_cache: bool = False
    only_if_cached: bool = False
    max_age: float = math.inf
    min_fresh: float = 0.0
    max_stale: float = 0.0
    stale_while_revalidate: float = 0.0
    stale_if_error: float = 0.0
    ttl: float | None = None
    tags: tuple[str, ...] = ()
    namespace: str = ""
    sample: int | None = None
    run: str = ""
    exact_only: bool = False
    max_error: float | None = None

    def accepts(self, entry: Entry, now: float, grace: float = 0.0) -> bool:
        """Whether the caller takes this entry, if it may be `grace` seconds past its time."""
        if self.no_cache or now - entry.created_at >= self.max_age + grace:
            return False
        return entry.pinned or now + self.min_fresh < entry.fresh_until + max(grace, self.max_stale)


def read_controls(headers: Mapping[str, str]) -> Controls:
    """Header names are lower case. A wrong `Rehit-` header or value raises BadRequest."""
    for name in headers:
        if name.startswith("rehit-") and name not in _KNOWN:
            raise BadRequest(f"Unknown header {name}. The cache's headers are {', '.join(_HEADERS)}.")
    return Controls(
        **_directives(headers.get("cache-control", "")),
        ttl=_ttl(headers.get("rehit-ttl")),
        tags=_tags(headers.get("rehit-tags", "")),
        namespace=_label("Rehit-Namespace", headers.get("rehit-namespace", "")),
        sample=_sample(headers["rehit-sample"]) if "rehit-sample" in headers else None,
        run=_label("Rehit-Run", headers.get("rehit-run", "")),
        exact_only=_exact_only(headers.get("rehit-match")),
        max_error=_max_error(headers.get("rehit-max-error")),
    )


def _directives(header: str) -> dict[str, Any]:
    """RFC 9111: names ignore case, and unknown ones are passed over."""
    found: dict[str, Any] = {}
    for directive in header.lower().split(","):
        name, _, value = (part.strip(' \t"') for part in directive.partition("="))
        field = name.replace("-", "_")
        if name in _FLAGS:
            found[field] = True
        elif name == "max-stale" and not value:
            found[field] = _MAX_SECONDS
        elif name in _TIMED:
            if not (value.isascii() and value.isdigit()):
                raise BadRequest(f"Cache-Control: {name} takes a whole number of seconds, not {value!r}.")
            found[field] = min(float(value), _MAX_SECONDS)
    return found


def _ttl(value: str | None) -> float | None:
    try:
        return None if value is None else parse_ttl(value, "Rehit-TTL")
    except ConfigError as error:
        raise BadRequest(f"{error}.") from None


def _label(header: str, value: str) -> str:
    if len(value) > MAX_LABEL_CHARS:
        raise BadRequest(f"{header}: a value may have {MAX_LABEL_CHARS} characters at most.")
    return value


def _tags(header: str) -> tuple[str, ...]:
    tags = tuple(dict.fromkeys(_label("Rehit-Tags", tag.strip()) for tag in header.split(",") if tag.strip()))
    if len(tags) > MAX_TAGS:
        raise BadRequest(f"Rehit-Tags: a request may have {MAX_TAGS} tags at most.")
    if any(tag.startswith(INTERNAL_TAG) for tag in tags):
        raise BadRequest(f"Rehit-Tags: tags that start with {INTERNAL_TAG!r} are reserved.")
    return tags


def _sample(value: str) -> int:
    if not (value.isascii() and value.isdigit() and len(value) < 19 and int(value) >= 1):
        raise BadRequest(f"Rehit-Sample must be a whole number from 1, not {value!r}.")
    return int(value)


def _exact_only(value: str | None) -> bool:
    if value is not None and value.lower() != "exact":
        raise BadRequest(f"Rehit-Match can only be 'exact', not {value!r}.")
    return value is not None


def _max_error(value: str | None) -> float | None:
    if value is None:
        return None
    try:
        budget = float(value)
    except ValueError:
        budget = math.nan
    if not 0 <= budget < 1:
        raise BadRequest(f"Rehit-Max-Error must be a share from 0 to 1, such as 0.005, not {value!r}.")
    return budget
