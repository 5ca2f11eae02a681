"""One line of the log that `rehit serve --record` writes, and how credentials are kept out of it."""

import re
from typing import Annotated, Any

import msgspec

from rehit.core.keys import fingerprint
from rehit.core.prices import Usage
from rehit.protocols.json_text import dumps
from rehit.protocols.registry import APIS

LOG_VERSION = 1
MASKED = "rehit-masked:"  # starts what stands in for a credential in a body

_PLAUSIBLE = msgspec.Meta(ge=0, lt=10**12)
_SECRET_FIELD = re.compile(
    r"(^key|(api|access|secret|private|subscription|account|auth).?keys?|secrets?|passw(or)?d|token"
    r"|auth|authorization|authentication|credentials?|cookies?|headers|connection.?string)$",
    re.IGNORECASE,
)
_VOCABULARY_FIELD = re.compile(r"(^|_)(bos|eos|pad|stop|unk)_token$")
_PROMPT_FIELDS = frozenset(name for api in APIS for name in (api.prompt_field, api.system_field) if name)
_SCHEMA_FIELDS = frozenset({"parameters", "input_schema", "schema", "json_schema", "guided_json"})
_SCHEMA_WORDS = frozenset({"properties", "$defs", "definitions", "items", "anyOf", "oneOf", "allOf"})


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


def masked(body: dict[str, Any], secret: bytes) -> dict[str, Any]:
    """Replaces credentials with fingerprints, so that different callers still differ."""

    def mask(name: str, value: Any) -> Any:
        if value and isinstance(value, str | dict | list) and _names_secret(name):
            return f"{MASKED}{fingerprint(secret, 'record', dumps(value))}"
        if isinstance(value, dict) and not (name in _SCHEMA_FIELDS and _SCHEMA_WORDS & value.keys()):
            return {inner: mask(inner, item) for inner, item in value.items()}
        if isinstance(value, list):
            return [mask("", item) if isinstance(item, dict | list) else item for item in value]
        return value

    return {name: value if name in _PROMPT_FIELDS else mask(name, value) for name, value in body.items()}


def _names_secret(name: str) -> bool:
    return bool(_SECRET_FIELD.search(name)) and not _VOCABULARY_FIELD.search(name)
