"""What Google's APIs share: paths, errors, token counts, and two spellings of every field."""

import re
from typing import Any
from urllib.parse import quote

from rehit.core.prices import Usage
from rehit.protocols.base import PATH_NAME, Api
from rehit.protocols.json_text import dumps
from rehit.protocols.usage import token_count

_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_UNDERSCORE = re.compile(r"(?<=[a-z])_([a-z])")


class GoogleApi(Api):
    """The base of the Gemini API and of Vertex AI, whose paths end in a model's name and a method."""

    version_prefix = "/v1beta/models/model"
    prefix_pattern = (
        rf"/v1\w*(/projects/{PATH_NAME}/locations/{PATH_NAME})?(/publishers/{PATH_NAME})?"
        rf"/(models|tunedModels|endpoints)/{PATH_NAME}"
    )
    model_in_path = re.compile(r"/([^/]+):\w+$")
    key_header = "x-goog-api-key"

    def with_model(self, path: str, model: str) -> str:
        folder, _, last = path.rpartition("/")
        return f"{folder}/{quote(model.removeprefix('models/'), safe='@')}:{last.rpartition(':')[2]}"

    def model_list_path(self, path: str) -> str:
        found = re.search(r"/v1\w*/models(?=/)", path)
        return path[: found.end()] if found else ""

    def error_body(self, status: int, message: str) -> bytes:
        kind = _STATUSES.get(status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
        return dumps({"error": {"code": status, "message": message, "status": kind}})


def gemini_usage(counts: Any) -> Usage | None:
    """The prompt's count includes the cached tokens. Thoughts are counted apart, and billed as output."""
    prompt = token_count(counts, "promptTokenCount") + token_count(counts, "toolUsePromptTokenCount")
    output = token_count(counts, "candidatesTokenCount") + token_count(counts, "thoughtsTokenCount")
    cached = min(prompt, token_count(counts, "cachedContentTokenCount"))
    return Usage(prompt - cached, output, cached) if prompt or output else None


def camel_case(fields: Any) -> Any:
    """An object's own fields, sorted and spelled as in replies. One that has both spellings keeps both."""
    if type(fields) is not dict:
        return fields
    spelled = {_UNDERSCORE.sub(lambda match: match[1].upper(), name): fields[name] for name in fields}
    return dict(sorted((spelled if len(spelled) == len(fields) else fields).items()))


def listed(value: Any) -> list[Any]:
    """Google takes a single value in place of a list."""
    return value if type(value) is list else [] if value is None else [value]
