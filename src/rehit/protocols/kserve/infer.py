"""POST /v2/models/NAME[/versions/V]/infer: the KServe v2 protocol, with Triton's binary extension.

Like Triton's response cache, this keys on the whole request: nothing in it says that the first dimension
is a batch of independent rows. Binary data is hashed as it was sent.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from blake3 import blake3

from rehit.core.entry import Layer
from rehit.core.reasons import Reason
from rehit.protocols.base import (
    JSON_TYPE,
    PATH_NAME,
    Answer,
    Api,
    BadRequest,
    ParsedRequest,
    Unstorable,
    field_at,
)
from rehit.protocols.canonical import (
    bypassed,
    identity_headers,
    identity_of,
    is_encoded,
    model_name,
    sorted_fields,
)
from rehit.protocols.ignore import IgnoreRule, rules_for, without_fields
from rehit.protocols.json_text import dumps, load_request, loads
from rehit.protocols.text import MISSHAPEN

_ROUTE = re.compile(r"/v2/models/[^/]+(/versions/[^/]+)?/infer$")
_PROVIDER_ROUTE = re.compile(rf"/v2/models/{PATH_NAME}(/versions/{PATH_NAME})?/infer")
_LENGTH_HEADER = "inference-header-content-length"
_BINARY_TYPE = "application/octet-stream"
_BINARY_SIZE = "parameters.binary_data_size"
_HARMLESS_PARAMETERS = ("priority", "timeout")
_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
_DATA_ARRAY = re.compile(rb'"data"\s*:\s*\[')
_NUMBER_BYTES = b"0123456789.,-+eE \r\n\t"
_LONG_ARRAY_BYTES = 1024
_NO_ID = "tensors"  # the form of a request without an id; with one, it is followed by the id's digest


class KServeApi(Api):
    """Inference on tensors, as KServe and Triton serve it."""

    name = "kserve"
    route = "/infer"
    version_prefix = "/v2"
    model_in_path = re.compile(r"/v2/models/([^/]+)/")
    prompt_field = "inputs"
    layer = Layer.TENSOR
    header_names = (*Api.header_names, _LENGTH_HEADER)

    def serves(self, path: str) -> bool:
        return _ROUTE.search(path) is not None

    def is_provider_route(self, path: str) -> bool:
        return _PROVIDER_ROUTE.fullmatch(path) is not None

    def is_json(self, body: bytes, headers: Mapping[str, str]) -> bool:
        return _LENGTH_HEADER not in headers and super().is_json(body, headers)

    def sequence_id(self, query: ParsedRequest) -> object:
        return field_at(query.body, "parameters.sequence_id")

    def _parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule], path: str
    ) -> ParsedRequest | None:
        if is_encoded(headers):
            return bypassed(Reason.ENCODED)
        length = _header_length(headers, len(body))
        # A length of 0 means that the body is one bare tensor.
        text, num_digests = _with_numbers_digested(body[:length] if length else b'{"inputs":[]}')
        fields, is_exact = load_request(text, allow_nan=True)
        if type(fields) is not dict or type(fields.get("inputs")) is not list:
            return None
        canonical = {name: fields[name] for name in sorted(fields) if name not in ("id", "parameters")}
        parameters = fields.get("parameters") or {}
        if type(parameters) is not dict or type(fields.get("id") or "") is not str or not is_exact:
            return bypassed(Reason.UNUSUAL)
        canonical["parameters"] = {
            n: parameters[n] for n in sorted(parameters) if n not in _HARMLESS_PARAMETERS
        }
        for name in ("inputs", "outputs"):
            if type(canonical.get(name)) is list:
                canonical[name] = [_tensor(tensor) for tensor in canonical[name]]
        canonical = without_fields(canonical, rules_for(ignore, ""))
        keyed_headers = identity_headers(headers)
        if num_digests:
            keyed_headers["digested-arrays"] = str(num_digests)
        if length < len(body):
            keyed_headers["binary-data"] = (
                f"{'bare ' * (not length)}{blake3(memoryview(body)[length:]).hexdigest()}"
            )
        return ParsedRequest(
            body=fields,
            model="",
            identity=identity_of(keyed_headers, canonical),
            form=_form(fields.get("id")),
            bypass=Reason.STATEFUL if _is_stateful(fields, parameters) else None,
            canonical=canonical,
            headers=keyed_headers,
        )

    def read(self, query: ParsedRequest, content_type: str, body: bytes) -> Answer | Unstorable:
        try:
            reply, length = _split(body)
            if reply.get("error"):
                return Unstorable(Reason.ERROR)
            if not reply["outputs"]:
                return Unstorable(Reason.EMPTY)
            sizes = [field_at(tensor, _BINARY_SIZE) for tensor in reply["outputs"]]
            if any(field_at(t, _BINARY_SIZE) is None and "data" not in t for t in reply["outputs"]):
                return Unstorable(Reason.MALFORMED)
            if length + sum(size or 0 for size in sizes) != len(body):
                return Unstorable(Reason.UNFINISHED)
        except MISSHAPEN:
            return Unstorable(Reason.MALFORMED)
        is_binary = any(size is not None for size in sizes)
        return Answer(
            body=body,
            content_type=_BINARY_TYPE if is_binary else JSON_TYPE,
            form=query.form,
            version=model_name(reply.get("model_version")),
        )

    def render(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        if query.form == answer.form:
            return answer.content_type, answer.body
        try:
            length = _split(answer.body)[1] if answer.content_type == _BINARY_TYPE else len(answer.body)
            fields = _undecoded_fields(answer.body[:length])
            if query.body.get("id") or "id" in fields:  # the stored reply's id belongs to another caller
                fields["id"] = query.body.get("id") or ""
            return answer.content_type, dumps(fields) + answer.body[length:]
        except MISSHAPEN:
            return None

    def reply_headers(self, content_type: str, body: bytes) -> list[tuple[bytes, bytes]]:
        if content_type != _BINARY_TYPE:
            return []
        try:
            return [(_LENGTH_HEADER.encode(), b"%d" % _split(body)[1])]
        except MISSHAPEN:
            return []

    def error_body(self, status: int, message: str) -> bytes:
        return dumps({"error": message})


def _header_length(headers: Mapping[str, str], body_length: int) -> int:
    text = headers.get(_LENGTH_HEADER)
    if text is None:
        return body_length or 1  # an empty body is bad JSON, not a bare tensor
    if not re.fullmatch(r"[0-9]{1,15}", text.strip()) or int(text) > body_length:
        raise BadRequest(f"Inference-Header-Content-Length must be a number from 0 to {body_length}.")
    return int(text)


def _with_numbers_digested(text: bytes) -> tuple[bytes, int]:
    """Decoding an image's numbers takes longer than many models do, so long flat arrays are only hashed."""
    pieces: list[bytes] = []
    done = end = 0
    while match := _DATA_ARRAY.search(text, end):
        start, end = match.end(), text.find(b"]", match.end())
        if end < 0:
            break
        if end - start > _LONG_ARRAY_BYTES and not text[start:end].translate(None, _NUMBER_BYTES):
            pieces += (text[done:start], b'"%b"' % blake3(text[start:end]).hexdigest().encode())
            done = end
    return b"".join((*pieces, text[done:])), len(pieces) // 2


def _form(request_id: str | None) -> str:
    """Requests with one id get the same bytes; another id has to be written in."""
    return f"{_NO_ID} {blake3(dumps(request_id)).hexdigest(16)}" if request_id else _NO_ID


def _tensor(tensor: Any) -> Any:
    result = sorted_fields(tensor)
    if type(result) is dict and "data" in result:
        result["data"] = blake3(dumps(result["data"])).hexdigest()
    return result


def _is_stateful(fields: dict[str, Any], parameters: dict[str, Any]) -> bool:
    if any(map(parameters.get, _SEQUENCE_PARAMETERS)):
        return True
    outputs = fields.get("outputs")
    tensors = (*fields["inputs"], *(outputs if type(outputs) is list else ()))
    return any(field_at(tensor, "parameters.shared_memory_region") is not None for tensor in tensors)


def _split(body: bytes) -> tuple[dict[str, Any], int]:
    """A reply's JSON and its length. The JSON itself says how much binary data follows it."""
    if b'"binary_data_size"' not in body:
        return loads(body), len(body)
    size = 4096
    while True:
        try:
            # Latin-1 makes each byte one character, so that the end is found in bytes.
            _, end = json.JSONDecoder().raw_decode(body[:size].decode("latin-1"), body.index(b"{"))
            break
        except ValueError:
            if size >= len(body):
                raise
            size *= 16
    reply = loads(body[:end])
    length = len(body) - sum(field_at(tensor, _BINARY_SIZE) or 0 for tensor in reply.get("outputs") or ())
    return reply, length if length >= end and not body[end:length].strip() else end


def _undecoded_fields(text: bytes) -> dict[str, Any]:
    """A reply's fields, with its numbers left as the server wrote them."""
    try:
        return dict(msgspec.json.decode(text, type=dict[str, msgspec.Raw]))
    except ValueError:  # it holds NaN
        return dict(loads(text))
