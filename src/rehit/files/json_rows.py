"""JSON Lines, and what gets saved in its place: one array of objects, or objects spread over lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import orjson

from rehit.core.errors import InputError
from rehit.core.units import format_size
from rehit.files.columns import Columns
from rehit.files.rows import BadRow, OnBad, Row, excerpt
from rehit.files.text import Lines

MAX_DEPTH = 200

_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels"
_BETWEEN_VALUES = re.compile(r"(?:[\s,]|```\w*)*")
_NOT_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)')

_Values = Iterator[tuple[int, Any]]


def json_rows(lines: Lines, file: str, columns: Columns, on_bad: OnBad, max_bytes: int) -> Iterator[Row]:
    first = next((pair for pair in lines if not _is_filler(pair[1])), None)
    if first is None:
        return
    lines = chain((first,), lines)
    opening = first[1].strip()
    is_spread = opening == "{" or (opening[0] == "[" and opening[1:].lstrip()[:1] in ("", "{", "]"))
    values = _spread_values(lines, file, max_bytes) if is_spread else _line_values(lines, file, on_bad)
    is_renaming = bool(columns)
    usual: tuple[str, ...] | None = None  # the last keys that needed no renaming
    for line, value in values:
        if type(value) is not dict:
            on_bad(BadRow(file, line, f"expected a JSON object, not {excerpt(value)}"))
            continue
        if is_renaming and (found := tuple(value)) != usual:
            if complaint := columns.complaint(found):
                on_bad(BadRow(file, line, complaint))
                continue
            names = columns.renamed(found)
            if names == found:
                usual = found
            else:
                value = dict(zip(names, value.values(), strict=True))
        yield Row(value, file, line)


def parse_json(text: str) -> Any:
    """One value, or a ValueError that says why not. NaN and Infinity, which Python writes, read as null."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        mended = _NOT_FINITE.sub(lambda match: "null" if match[1] else match[0], text).strip()
        try:
            value = orjson.loads(mended.removesuffix(","))
        except orjson.JSONDecodeError:
            if "depth" in error.msg or "recursion" in error.msg:
                raise ValueError(_TOO_DEEP) from None
            raise ValueError(f"not valid JSON: {error.msg} at column {error.pos + 1}") from None
    if len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def _is_filler(line: str) -> bool:
    return not line.strip(" \t\n\0\x1a\xa0") or line.startswith("```")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return True


def _line_values(lines: Lines, file: str, on_bad: OnBad) -> _Values:
    for number, line in lines:
        if line[:1] != "{" and _is_filler(line):
            continue
        try:
            value = parse_json(line)
        except ValueError as error:
            on_bad(BadRow(file, number, str(error)))
        else:
            yield number, value


def _spread_values(lines: Lines, file: str, max_bytes: int) -> _Values:
    """A mistake here ends the file, since nothing tells where the next value starts."""
    decode = json.JSONDecoder().raw_decode
    buffer, position, line, in_array = "", 0, 0, False

    def read_more() -> bool:
        nonlocal buffer, position, line
        pieces, size = [buffer[position:]], 0
        for number, text in lines:
            line = line or number
            pieces.append(text)
            size += len(text)
            if size > max(len(pieces[0]), 1 << 16):  # doubling keeps a long value from being parsed often
                break
        buffer, position = "".join(pieces), 0
        return size > 0

    def advance(end: int) -> None:
        nonlocal position, line
        position, line = end, line + buffer.count("\n", position, end)

    while True:
        between = _BETWEEN_VALUES.match(buffer, position)
        advance(between.end() if between else position)
        if position == len(buffer):
            if read_more():
                continue
            if in_array:
                raise InputError(f"{file} is cut short: its JSON array is not closed")
            return
        if buffer[position] == "[]"[in_array]:
            in_array = not in_array
            advance(position + 1)
            continue
        try:
            end = decode(buffer, position)[1]
            value = parse_json(buffer[position:end])
        except json.JSONDecodeError as error:
            where = line + buffer.count("\n", position, error.pos)
            if len(buffer) - position > max_bytes:
                raise BadRow(file, line, f"the value is over the limit of {format_size(max_bytes)}") from None
            if not buffer[error.pos :].strip() and read_more():
                continue
            raise BadRow(file, where, f"not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise BadRow(file, line, _TOO_DEEP if isinstance(error, RecursionError) else str(error)) from None
        yield line, value
        advance(end)
