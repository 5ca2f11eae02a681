"""Finds the model in a request that no `Api` has read, so that it can go to the right service."""

import re
import zlib
from collections.abc import Mapping
from email.message import Message
from urllib.parse import parse_qs, unquote

from rehit.protocols.json_text import loads
from rehit.protocols.multipart import form_parts

_MAX_DECODED_BYTES = 64_000_000
_IN_PATH = re.compile(r"/deployments/([^/]+)|/model/(.+)/[\w-]+$|/models/(.+?)(?::[a-z]+[A-Z]\w*)?$")
_UPLOAD_PATH = re.compile(r"/(files|uploads|blobs)(/|$)")


def named_model(path: str, query_string: str, headers: Mapping[str, str], body: bytes | None) -> str | None:
    """Empty if the request names no model, and None if that cannot be told. A body of None was too long."""
    if match := _IN_PATH.search(path):
        return unquote(next(filter(None, match.groups())))
    if in_query := parse_qs(query_string).get("model"):
        return in_query[-1]
    if body == b"" or _UPLOAD_PATH.search(path):
        return ""
    try:
        return None if body is None else _in_body(_decoded(body, headers), headers.get("content-type", ""))
    except (ValueError, RecursionError, zlib.error):
        return None


def _decoded(body: bytes, headers: Mapping[str, str]) -> bytes:
    if headers.get("content-encoding", "identity").strip().lower() == "identity":
        return body
    return zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(body, _MAX_DECODED_BYTES)  # gzip or deflate


def _in_body(body: bytes, content_type: str) -> str:
    kind = Message()
    kind["content-type"] = content_type
    if boundary := kind.get_boundary():
        parts = form_parts(body, boundary.encode("latin-1"))
        named = (
            data for part, data in parts if part.get_param("name", header="content-disposition") == "model"
        )
        return next(named, b"").decode()
    if body.lstrip()[:1] != b"{":
        return ""
    model = loads(body).get("model")
    return model if isinstance(model, str) else ""
