"""JSON read and written so that two different texts never pass for one value.

msgspec does the work. It keeps big integers whole, and the standard library takes over for what it refuses:
lone surrogates, a byte order mark, and numbers that no float holds.

A call into msgspec holds the interpreter's lock, so long texts are worked on in pieces: other threads then
run between the pieces.
"""

import io
import json
import math
from collections.abc import Iterable
from typing import Any, NoReturn

import msgspec

from rehit.protocols.base import MAX_DEPTH, BadRequest

_DOUBLE_DIGITS = 17
_COUNT_BRACKETS_UP_TO = 4096  # in longer bodies, which are mostly text, walking the value is quicker
_PIECE_BYTES = 1 << 20
_SPLIT_LEVELS = 3  # far enough down to reach the rows of any provider's embeddings
MAX_VALUES = 8_000_000  # these two bound a parsed request's memory, which can be 30 times its text
MAX_CONTAINERS = 1_000_000


class _NonFinite(float):
    """An infinity or NaN. msgspec writes those as null, but refuses a subclass, so `json` writes it."""


def _reply_float(text: str) -> float:
    value = float(text)
    return value if math.isfinite(value) else _NonFinite(value)


def _fits_a_double(text: str) -> bool:
    digits = text.lower().partition("e")[0].replace(".", "").strip("-0")
    return not digits or (len(digits) <= _DOUBLE_DIGITS and 0 < abs(float(text)) < math.inf)


def _request_float(text: str) -> float:
    if (len(text) > _DOUBLE_DIGITS or "e" in text or "E" in text) and not _fits_a_double(text):
        raise ValueError(text)
    return float(text)


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_decode_outermost = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode
_decode_request = msgspec.json.Decoder(float_hook=_request_float).decode


def dumps(value: Any) -> bytes:
    """Compact JSON, with the fields in their order."""
    try:
        return _encode(value)
    except (UnicodeEncodeError, TypeError):
        return json.dumps(value, separators=(",", ":")).encode()


def dumps_with_rows(value: dict[str, Any], name: str, rows: Iterable[Any]) -> bytes:
    """As `dumps`, with the rows as a list in the field `name`. Only one row is in memory at a time."""
    names = list(value)
    before = dumps({field: value[field] for field in names[: names.index(name)]} | {name: None})
    after = dumps({field: value[field] for field in names[names.index(name) + 1 :]})
    text = io.BytesIO()
    text.write(before.removesuffix(b"null}") + b"[")
    for number, row in enumerate(rows):
        text.write(b"," + dumps(row) if number else dumps(row))
    text.write(b"]}" if after == b"{}" else b"]," + after[1:])
    return text.getvalue()


def loads(text: bytes | str) -> Any:
    """As leniently as an SDK reads a reply. Raises ValueError, or RecursionError."""
    try:
        return _decode(text) if len(text) <= _PIECE_BYTES else _decode_in_pieces(text, _SPLIT_LEVELS)
    except ValueError:
        return json.loads(text, parse_float=_reply_float, parse_constant=_NonFinite)


def _decode_in_pieces(text: bytes | str | msgspec.Raw, levels: int) -> Any:
    if len(text) <= _PIECE_BYTES or not levels:
        return _decode(text)
    try:
        parts = _decode_outermost(text)
    except msgspec.ValidationError:  # a long string
        return _decode(text)
    if isinstance(parts, dict):
        return {name: _decode_in_pieces(part, levels - 1) for name, part in parts.items()}
    return [_decode_in_pieces(part, levels - 1) for part in parts]


def load_request(body: bytes, allow_nan: bool = False) -> tuple[Any, bool]:
    """The value, and whether it represents the text exactly. Raises BadRequest.

    It does not when an object repeats a field or a number is too fine for a double: servers differ on those.
    """
    if len(body) > 2 * MAX_CONTAINERS and _is_too_rich(body) and _is_too_rich(_outside_strings(body)):
        limits = f"{MAX_VALUES:,} values, or {MAX_CONTAINERS:,} objects and arrays"
        raise BadRequest(f"The request body holds over {limits}.", 413)
    try:
        try:
            value = _decode_request(body)
            is_exact = _lost_no_field(body, value)
        except ValueError:
            is_exact = False
        if not is_exact:
            value, is_exact = _load_carefully(body, allow_nan)
    except RecursionError:
        _refuse_depth()
    if len(body) > 2 * MAX_DEPTH and (
        len(body) > _COUNT_BRACKETS_UP_TO or body.count(b"{") + body.count(b"[") > MAX_DEPTH
    ):
        _check_depth(value)
    return value, is_exact


def _is_too_rich(text: bytes) -> bool:
    return _count(text, b",") > MAX_VALUES or _count(text, b"{") + _count(text, b"[") > MAX_CONTAINERS


def _outside_strings(body: bytes) -> bytes:
    text = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside, is_in_string = [], False
    for start in range(0, len(text), _PIECE_BYTES):
        parts = text[start : start + _PIECE_BYTES].split(b'"')
        outside.append(b"".join(parts[is_in_string::2]))
        is_in_string ^= len(parts) % 2 == 0
    return b"".join(outside)


def _count(text: bytes, byte: bytes) -> int:
    if len(text) <= _PIECE_BYTES:
        return text.count(byte)
    # Finding is far quicker than counting, and most pieces of a long request are base64.
    pieces = ((start, start + _PIECE_BYTES) for start in range(0, len(text), _PIECE_BYTES))
    return sum(text.count(byte, *piece) for piece in pieces if text.find(byte, *piece) >= 0)


def _lost_no_field(body: bytes, value: Any) -> bool:
    """Dropping a repeated field drops a colon, so compare counts. An escaped colon could hide the loss."""
    again = _encode(value)
    return again == body or (
        _count(again, b":") == _count(body, b":")
        and (b"\\" not in body or (b"\\u003a" not in body and b"\\u003A" not in body))
    )


def _load_carefully(body: bytes, allow_nan: bool) -> tuple[Any, bool]:
    is_exact = True

    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal is_exact
        result = dict(pairs)
        is_exact &= len(result) == len(pairs)
        return result

    def fraction(text: str) -> float:
        nonlocal is_exact
        is_exact &= _fits_a_double(text)
        return _reply_float(text)

    def integer(text: str) -> int:
        nonlocal is_exact
        try:
            return int(text)
        except ValueError:  # more digits than Python converts
            is_exact = False
            return 0

    def constant(text: str) -> float:
        if not allow_nan:
            raise ValueError(f"{text} is not a JSON value")
        return _NonFinite(text)

    try:
        value = json.loads(
            body, object_pairs_hook=fields, parse_float=fraction, parse_int=integer, parse_constant=constant
        )
    except ValueError as error:
        raise BadRequest(f"The request body is not valid JSON: {error}") from None
    return value, is_exact


def _check_depth(value: Any) -> None:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    _refuse_depth()


def _refuse_depth() -> NoReturn:
    raise BadRequest(f"The request body is nested deeper than {MAX_DEPTH} levels.") from None
