"""When a URL in a reply stops working, so that the reply is not served beyond that."""

import math
from datetime import UTC, datetime
from urllib.parse import parse_qsl, urlsplit

_UNSTATED_SECONDS = 3600  # what OpenAI promises for its images, and so the most to assume of any
_DOWNLOAD_SECONDS = 60  # left for the caller to fetch the URL


def usable_until(url: str, now: float) -> float:
    """The last moment at which to hand out the URL. It is `now` if the URL's own dates cannot be read."""
    if url.startswith("data:"):
        return math.inf
    try:
        left = _expiry(dict(parse_qsl(urlsplit(url).query.lower())), now) - now
    except (ValueError, KeyError, OverflowError):
        return now
    return now + max(0.0, left - min(_DOWNLOAD_SECONDS, left / 10))


def _expiry(fields: dict[str, str], now: float) -> float:
    if "se" in fields:  # Azure's shared access signatures, with the expiry of the key that signed them
        return min(_timestamp(fields[name]) for name in ("se", "ske") if name in fields)
    for store in ("x-amz", "x-goog", "x-oss", "x-tos"):
        if f"{store}-expires" in fields:
            return _timestamp(fields[f"{store}-date"]) + int(fields[f"{store}-expires"])
    return int(fields["expires"]) if "expires" in fields else now + _UNSTATED_SECONDS


def _timestamp(text: str) -> float:
    moment = datetime.fromisoformat(text.upper())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
