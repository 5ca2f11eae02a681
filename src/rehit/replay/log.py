"""One line of the log that `rehit serve --record` writes."""

from typing import Annotated, Any

import msgspec

from rehit.core.prices import Usage

LOG_VERSION = 1
MASKED = "rehit-masked:"  # starts what stands in for a credential in a body

_PLAUSIBLE = msgspec.Meta(ge=0, lt=10**12)


class LogRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    rehit_log: int  # the format's version; every line has it, so that logs can be cut and joined
    time: float
    path: str  # includes the query string, without credentials
    tenant: str = ""
    bypass: str = ""  # why it was not cached; such a line holds nothing of the request's content
    headers: dict[str, str] = {}  # only those that change the key or steer the cache
    body: dict[str, Any] | None = None
    body_base64: str = ""  # replaces `body` for a request that JSON cannot hold
    failed: bool = False  # the reply was not one to store
    answer: str | None = None
    answer_bytes: Annotated[int, _PLAUSIBLE] = 0
    usage: Usage | None = None
    seconds: Annotated[float, _PLAUSIBLE] = 0.0  # how long the upstream took; 0 for a hit
