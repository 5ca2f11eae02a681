"""Embedding APIs whose reply lists one JSON row for each input, in order.

A stored value is one byte that names its format, and then a JSON pair: the row, and the reply's other fields.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Final

from rehit.core.entry import Layer
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.base import ParsedRequest, Unstorable, field_at
from rehit.protocols.canonical import bypassed, identity_headers, identity_of, is_encoded, model_name
from rehit.protocols.ignore import IgnoreRule, rules_for, without_fields
from rehit.protocols.json_text import dumps, load_request, loads
from rehit.protocols.per_input import PerInputApi, Rows
from rehit.protocols.remote_content import has_remote_media
from rehit.protocols.text import MISSHAPEN
from rehit.protocols.usage import token_count

_PAIR: Final = b"p"
_ZEROS: Final = b"z"  # a pair with a vector of zeros, which is delivered and never stored


class JsonRowsApi(PerInputApi):
    """The base of embedding APIs that keep each row exactly as the provider wrote it."""

    layer: ClassVar[str] = Layer.EMBEDDING
    harmless: ClassVar[frozenset[str]] = frozenset()
    input_type: ClassVar[type] = str
    rows_field: ClassVar[str] = "embeddings"
    token_fields: ClassVar[tuple[str, ...]] = ()  # each holds the batch's token count; dots lead into objects

    def _parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule], path: str
    ) -> ParsedRequest | None:
        if is_encoded(headers):
            return bypassed(Reason.ENCODED)
        fields, is_exact = load_request(body)
        given = field_at(fields, self.prompt_field)
        if type(given) not in (str, list):
            return None
        model, inputs = model_name(fields.get("model")), [given] if type(given) is str else given
        settings = {n: fields[n] for n in sorted(fields) if n != self.prompt_field and n not in self.harmless}
        canonical = without_fields(settings, rules_for(ignore, model or self.model_in(path)))
        canonical, keyed_headers = canonical | {self.prompt_field: inputs}, identity_headers(headers)
        return ParsedRequest(
            body=fields,
            model=model,
            identity=identity_of(keyed_headers, canonical),
            form="rows",
            bypass=None if is_exact and set(map(type, inputs)) == {self.input_type} else Reason.UNUSUAL,
            canonical=canonical,
            headers=keyed_headers,
        )

    def has_remote_content(self, query: ParsedRequest) -> bool:
        return has_remote_media(query.body)

    def read_rows(self, query: ParsedRequest, count: int, body: bytes) -> Rows | Unstorable:
        try:
            reply = loads(body)
            if reply.get("error"):
                return Unstorable(Reason.ERROR)
            rows = self._take_rows(reply)
            usage = self._usage_in(reply, rows)
            if len(rows) != count:
                return Unstorable(Reason.MALFORMED, usage)
            faults = [vector_fault(row) for row in rows]
        except MISSHAPEN:
            return Unstorable(Reason.MALFORMED)
        if Reason.MALFORMED in faults:
            return Unstorable(Reason.MALFORMED, usage)
        pairs = zip(faults, rows, strict=True)
        return Rows(
            [(_ZEROS if fault else _PAIR) + dumps((row, reply)) for fault, row in pairs], usage, "", reply
        )

    def is_usable(self, vector: bytes) -> bool:
        return not vector.startswith(_ZEROS)

    def is_vector(self, value: bytes) -> bool:
        return value.startswith(_PAIR + b"[") and value.endswith(b"}]")

    def numbers(self, vector: bytes) -> Any:
        return next(_vectors_in(loads(vector[1:])[0]))

    def build(
        self,
        query: ParsedRequest,
        vectors: Sequence[bytes],
        fresh: Rows | None = None,
        version: str = "",
        tokens: int = 0,
    ) -> bytes:
        pairs = [loads(vector[1:]) for vector in vectors]
        envelope = loads(dumps(fresh.envelope)) if fresh else pairs[0][1]
        tokens += fresh.usage.total if fresh and fresh.usage else 0
        for path in self.token_fields:
            parent, _, name = path.rpartition(".")
            if field_at(envelope, path) is not None:
                (field_at(envelope, parent) if parent else envelope)[name] = tokens
        return dumps(self._with_rows(query, envelope, [row for row, _ in pairs]))

    def _take_rows(self, reply: dict[str, Any]) -> list[Any]:
        """Removes all that belongs to single inputs from the reply, and returns the rows."""
        rows = reply.pop(self.rows_field)
        if type(rows) is not list:
            raise TypeError("not a list of rows")
        return rows

    def _with_rows(self, query: ParsedRequest, envelope: dict[str, Any], rows: list[Any]) -> dict[str, Any]:
        return {self.rows_field: rows} | envelope

    def _usage_in(self, reply: dict[str, Any], rows: list[Any]) -> Usage | None:
        tokens = max((token_count(reply, name) for name in self.token_fields), default=0)
        return Usage(input=tokens) if tokens else None


def vector_fault(row: Any) -> Reason | None:
    """Why the vectors in a piece of a reply must not be stored; None if they may be."""
    vectors = list(_vectors_in(row))
    if not vectors or not all(math.isfinite(sum(vector)) for vector in vectors):
        return Reason.MALFORMED
    return None if all(map(any, vectors)) else Reason.UNUSABLE


def _vectors_in(value: Any) -> Iterator[list[float]]:
    if type(value) is list and value and isinstance(value[0], int | float):
        yield value
    elif type(value) in (list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _vectors_in(item)
