"""The replies that the cache makes itself."""

from rehit.core.entry import Entry
from rehit.pipeline.exchange import Headers, Reply
from rehit.pipeline.reply import status
from rehit.protocols.base import Api
from rehit.protocols.errors import default_error

JSON_HEADER = (b"content-type", b"application/json")


def refusal(api: Api | None, code: int, message: str) -> Reply:
    """An error in the provider's shape, so that its SDK raises the usual exception."""
    body = api.error_body(code, message) if api else default_error(code, message)
    return Reply(code, [JSON_HEADER], body)


def not_cached(api: Api | None) -> Reply:
    reply = refusal(api, 504, "The request says only-if-cached, and the cache has no answer to it.")
    reply.headers.append((b"x-should-retry", b"false"))  # or the SDKs would ask twice more
    return reply


def hit(headers: Headers, body: bytes, entry: Entry, key: str, detail: str, now: float) -> Reply:
    age = max(0, int(now - entry.created_at))
    headers += ((status.NAME, status.hit(key, detail)), (b"age", b"%d" % age))
    return Reply(200, headers, body)


def without_cookies(headers: Headers) -> Headers:
    """For a caller who shares another's call."""
    return [header for header in headers if header[0] != b"set-cookie"]
