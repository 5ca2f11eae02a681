"""Replaces credentials in a logged body with fingerprints, so that different callers still differ."""

import re
from typing import Any

from rehit.core.keys import fingerprint
from rehit.protocols.json_text import dumps
from rehit.protocols.registry import APIS
from rehit.replay.log import MASKED

_SECRET_FIELD = re.compile(
    r"(^key|(api|access|secret|private|subscription|account|auth).?keys?|secrets?|passw(or)?d|token"
    r"|auth|authorization|authentication|credentials?|cookies?|headers|connection.?string)$",
    re.IGNORECASE,
)
_VOCABULARY_FIELD = re.compile(r"(^|_)(bos|eos|pad|stop|unk)_token$")
_PROMPT_FIELDS = frozenset(name for api in APIS for name in (api.prompt_field, api.system_field) if name)
_SCHEMA_FIELDS = frozenset({"parameters", "input_schema", "schema", "json_schema", "guided_json"})
_SCHEMA_WORDS = frozenset({"properties", "$defs", "definitions", "items", "anyOf", "oneOf", "allOf"})


def masked(body: dict[str, Any], secret: bytes) -> dict[str, Any]:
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
