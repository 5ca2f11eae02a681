"""POST …/embeddings, cached input by input.

A stored vector is one byte that names its format, and then its data. A new format takes a new byte.
"""

import math
import sys
from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

from rehit.core.entry import Layer
from rehit.core.reasons import Reason
from rehit.protocols.base import ParsedRequest, Resemblance, Unstorable
from rehit.protocols.canonical import bypassed, identity_headers, identity_of, is_encoded, model_name
from rehit.protocols.ignore import IgnoreRule, rules_for, without_fields
from rehit.protocols.json_text import dumps, dumps_with_rows, load_request, loads
from rehit.protocols.openai.provider import OpenAiApi
from rehit.protocols.per_input import PerInputApi, Rows
from rehit.protocols.text import MISSHAPEN

_SINGLES: Final = b"f"  # little-endian float32
_DOUBLES: Final = b"d"  # little-endian float64, for numbers that float32 would round
_ROW: Final = b"j"  # the reply's row as JSON: it holds more than a vector, or not floats

_ENCODINGS = ("float", "base64")
_HARMLESS = ("input", "encoding_format", "user")
# Any other field might change what the base64 holds, as `output_dtype` does, so encodings stay apart.
_FLOAT32_FIELDS = frozenset({"model", "dimensions", "input_type", "task", "truncate"})


class EmbeddingsApi(OpenAiApi, PerInputApi):
    """OpenAI's embeddings. A stored vector serves requests for floats and for base64 alike."""

    name = "embeddings"
    route = "/embeddings"
    layer = Layer.EMBEDDING

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        if "input" not in body or "messages" in body:
            return Resemblance.NONE
        given, model = body["input"], str(body.get("model", "")).lower()
        is_batch = isinstance(given, list) and bool(given) and not isinstance(given[0], dict)
        is_distinct = is_batch or "embed" in model or "encoding_format" in body or "dimensions" in body
        return Resemblance.DISTINCT if is_distinct else Resemblance.SHAPE

    def _parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule], path: str
    ) -> ParsedRequest | None:
        if is_encoded(headers):
            return bypassed(Reason.ENCODED)
        fields, is_exact = load_request(body)
        if type(fields) is not dict or type(fields.get("input")) not in (str, list):
            return None
        model, encoding = model_name(fields.get("model")), fields.get("encoding_format") or "float"
        settings = {name: fields[name] for name in sorted(fields) if name not in _HARMLESS}
        settings = without_fields(settings, rules_for(ignore, model))
        if not settings.keys() <= _FLOAT32_FIELDS:
            settings = settings | {"encoding_format": encoding}
        keyed_headers, inputs = identity_headers(headers), _inputs(fields)
        is_usual = is_exact and encoding in _ENCODINGS and _are_inputs(inputs)
        # With late chunking, each vector depends on the other inputs.
        is_usual = is_usual and not fields.get("late_chunking") and not fields.get("stream")
        canonical = settings | {"input": inputs}
        return ParsedRequest(
            body=fields,
            model=model,
            identity=identity_of(keyed_headers, canonical),
            form=str(encoding),
            bypass=None if is_usual else Reason.UNUSUAL,
            canonical=canonical,
            headers=keyed_headers,
        )

    def read_rows(self, query: ParsedRequest, count: int, body: bytes) -> Rows | Unstorable:
        try:
            reply = loads(body)
            usage = self.usage(reply.get("usage"))
            if reply.get("error"):
                return Unstorable(Reason.ERROR, usage)
            rows = reply.pop("data")
            if not rows or not all(row["embedding"] for row in rows):
                return Unstorable(Reason.EMPTY, usage)
            # Gemini leaves out an index of 0, and some servers leave out all of them.
            indexes = [row.pop("index", None) for row in rows]
            is_numbered = any(index is not None for index in indexes)
            by_index = dict(
                zip([i or 0 for i in indexes] if is_numbered else range(len(rows)), rows, strict=True)
            )
            if len(rows) != count or by_index.keys() != set(range(count)):
                return Unstorable(Reason.UNFINISHED if len(rows) < count else Reason.MALFORMED, usage)
            rows.clear()  # so that each row is freed once it is packed, and not all of them at the end
            is_float32 = "encoding_format" not in query.canonical
            vectors = [_packed(by_index.pop(index), is_float32) for index in range(count)]
        except (*MISSHAPEN, OverflowError):
            return Unstorable(Reason.MALFORMED)
        return Rows(vectors, usage, model_name(reply.get("model")), reply)

    def is_vector(self, value: bytes) -> bool:
        kind, size = value[:1], len(value) - 1
        if kind == _ROW:
            try:
                return "embedding" in loads(value[1:]).keys()  # noqa: SIM118 (it may be no object)
            except MISSHAPEN:
                return False
        return size > 0 and ((kind == _SINGLES and size % 4 == 0) or (kind == _DOUBLES and size % 8 == 0))

    def is_usable(self, vector: bytes) -> bool:
        # A zero has no bit set but its sign, so the first number nearly always settles it.
        return bool(vector[:1] != _ROW and vector[1:9].strip(b"\0\x80")) or super().is_usable(vector)

    def numbers(self, vector: bytes) -> Any:
        return _row(vector, 0, as_base64=False)["embedding"]

    def build(
        self,
        query: ParsedRequest,
        vectors: Sequence[bytes],
        fresh: Rows | None = None,
        version: str = "",
        tokens: int = 0,
    ) -> bytes:
        rows = (_row(vector, index, query.form == "base64") for index, vector in enumerate(vectors))
        reply: dict[str, Any] = {"object": "list", "data": None, "model": version or query.model}
        if fresh:
            reply |= fresh.envelope
            tokens += fresh.usage.total if fresh.usage else 0
        usage = reply.get("usage")
        counts = {"prompt_tokens": tokens, "total_tokens": tokens}
        reply["usage"] = usage | counts if isinstance(usage, dict) else counts
        return dumps_with_rows(reply, "data", rows)


def _inputs(fields: dict[str, Any]) -> list[Any]:
    given = fields["input"]
    return [given] if type(given) is str or (given and type(given[0]) is int) else given


def _are_inputs(inputs: list[Any]) -> bool:
    """All texts, or all lists of token ids. The upstream is left to refuse or explain anything else."""
    kinds = set(map(type, inputs))
    if kinds == {list}:
        return all(set(map(type, ids)) == {int} for ids in inputs)
    return kinds == {str}


def _packed(row: dict[str, Any], is_float32: bool) -> bytes:
    embedding = row["embedding"]
    if type(embedding) not in (str, list):
        raise TypeError("not a vector")
    is_bare = all(value is None for name, value in row.items() if name not in ("object", "embedding"))
    if type(embedding) is str:
        data = b64decode(embedding, validate=True)
        if is_float32:
            _refuse_overflow(_little_endian(array("f", data)))
        if is_bare and is_float32:
            return _SINGLES + data
    elif type(embedding[0]) is list:
        _refuse_overflow(map(sum, embedding))
    else:
        _refuse_overflow(embedding)
        if is_bare and is_float32:
            singles = array("f", embedding)
            if singles.tolist() == embedding:
                return _SINGLES + _little_endian(singles).tobytes()
            return _DOUBLES + _little_endian(array("d", embedding)).tobytes()
    return _ROW + dumps(row | {"embedding": _as_floats(embedding)} if is_float32 else row)


def _refuse_overflow(numbers: Iterable[float]) -> None:
    if not math.isfinite(sum(numbers)):
        raise ValueError("the model overflowed")


def _as_floats(embedding: Any) -> Any:
    return _little_endian(array("f", b64decode(embedding))).tolist() if type(embedding) is str else embedding


def _row(vector: bytes, index: int, as_base64: bool) -> dict[str, Any]:
    kind, data = vector[:1], vector[1:]
    if kind == _ROW:
        row: dict[str, Any] = loads(data)
        return row | {"index": index}
    embedding: str | list[float]
    if kind == _SINGLES and as_base64:
        embedding = b64encode(data).decode()
    else:
        numbers = _little_endian(array("f" if kind == _SINGLES else "d", data))
        embedding = b64encode(_little_endian(array("f", numbers))).decode() if as_base64 else numbers.tolist()
    return {"object": "embedding", "index": index, "embedding": embedding}


def _little_endian(numbers: "array[float]") -> "array[float]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers
