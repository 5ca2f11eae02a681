"""JSON read and written so that two different texts never pass for one value.

msgspec does the work. It keeps big integers whole, and the standard library takes over for what it refuses:
lone surrogates, a byte order mark, and numbers that no float holds.
"""

import json
import math
from typing import Any, NoReturn

import msgspec

from rehit.protocols.base import MAX_DEPTH, BadRequest

_DOUBLE_DIGITS = 17
_COUNT_BRACKETS_UP_TO = 4096  # in longer bodies, which are mostly text, walking the value is quicker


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
_decode_request = msgspec.json.Decoder(float_hook=_request_float).decode


def dumps(value: Any) -> bytes:
    """Compact JSON, with the fields in their order."""
    try:
        return _encode(value)
    except (UnicodeEncodeError, TypeError):
        return json.dumps(value, separators=(",", ":")).encode()


def loads(text: bytes | str) -> Any:
    """As leniently as an SDK reads a reply. Raises ValueError, or RecursionError."""
    try:
        return _decode(text)
    except ValueError:
        return json.loads(text, parse_float=_reply_float, parse_constant=_NonFinite)


def load_request(body: bytes, allow_nan: bool = False) -> tuple[Any, bool]:
    """The value, and whether it represents the text exactly. Raises BadRequest.

    It does not when an object repeats a field or a number is too fine for a double: servers differ on those.
    """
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


def _lost_no_field(body: bytes, value: Any) -> bool:
    """Dropping a repeated field drops a colon, so compare counts. An escaped colon could hide the loss."""
    again = _encode(value)
    return again == body or (
        again.count(b":") == body.count(b":") and b"\\u003a" not in body and b"\\u003A" not in body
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
