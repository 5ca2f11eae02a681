"""Finds media that a request gives by URL. What lies behind a URL can change while the request does not."""

import re
from typing import Any

_URL = re.compile(r"\s*[a-zA-Z][a-zA-Z0-9+.-]{1,20}://")
_NESTED_PARTS = ("content", "output")
_MEDIA_FIELDS = ("file", "source", "image", "audio", "video", "input_audio", "document")
_URI_FIELDS = frozenset({"url", "uri", "fileUri", "file_uri", "gcsUri", "image", "image_url", "file_url"})
_CALLERS_DATA = frozenset({"args", "response", "json", "toolUse", "tools"})  # a URL in these is only text
_UPLOADED_FILES = "https://generativelanguage.googleapis.com/"
_LOCATION_FIELDS = ("url", "file_data", "file_id", "data")


def is_url(value: Any) -> bool:
    """A `data:` URL holds its content, and an uploaded file's id always names the same bytes."""
    return type(value) is str and _URL.match(value) is not None


def has_remote_parts(parts: Any) -> bool:
    """Takes a list of turns or of content parts, in the shapes that OpenAI's and Anthropic's APIs use."""
    return type(parts) is list and any(_is_remote(part) for part in parts if type(part) is dict)


def has_remote_media(value: Any) -> bool:
    """Searches any JSON for a field that locates media, as Google, Bedrock and the rerankers write one."""
    if type(value) is list:
        return any(map(has_remote_media, value))
    return type(value) is dict and any(
        (name in _URI_FIELDS and is_url(item) and not item.startswith(_UPLOADED_FILES))
        or (name not in _CALLERS_DATA and has_remote_media(item))
        for name, item in value.items()
    )


def _is_remote(part: dict[str, Any]) -> bool:
    for name, value in part.items():
        if name in _NESTED_PARTS:
            if has_remote_parts([value] if type(value) is dict else value):
                return True
        elif name.endswith("_url") or name in _MEDIA_FIELDS:
            if type(value) is not dict:
                if name != "source" and is_url(value):  # a search result's source is only a label
                    return True
            elif value.get("type") != "text" and (
                any(is_url(value.get(field)) for field in _LOCATION_FIELDS) or _is_remote(value)
            ):
                return True
    return False
