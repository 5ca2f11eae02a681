"""JSON Lines, a JSON array of objects, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import ijson
import msgspec

from rehit.core.errors import InputError
from rehit.core.units import format_size
from rehit.files.columns import Columns
from rehit.files.rows import BadRow, OnBad, Row, excerpt
from rehit.files.text import Lines

MAX_DEPTH = 200

_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels"
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_DOCUMENT_START = re.compile(r"\{$|\[\s*([{\]]|$)")
_PAGE_FIELDS = frozenset({"data", "meta", "error", "total", "page", "page_size", "total_pages"})

_Values = Iterator[tuple[int, Any]]


def json_rows(lines: Lines, file: str, columns: Columns, on_bad: OnBad, max_bytes: int) -> Iterator[Row]:
    first = next((pair for pair in lines if pair[1].strip()), None)
    if first is None:
        return
    lines = chain((first,), lines)
    opening = first[1].strip()
    if _DOCUMENT_START.match(opening):
        values = _document_values(lines, file, opening[0] == "[", max_bytes)
    else:
        values = _line_values(lines, file, on_bad)
    is_renaming = bool(columns)
    usual: tuple[str, ...] | None = None  # the last keys that needed no renaming
    for line, value in _without_pages(values):
        if type(value) is not dict:
            on_bad(BadRow(file, line, f"expected a JSON object, not {excerpt(value)}"))
            continue
        headings: tuple[str, ...] = ()
        if is_renaming and (found := tuple(value)) != usual:
            if mismatch := columns.mismatch(found):
                on_bad(BadRow(file, line, mismatch))
                continue
            names = columns.renamed(found)
            if names == found:
                usual = found
            else:
                value, headings = dict(zip(names, value.values(), strict=True)), found
        yield Row(value, file, line, "line", headings)


def parse_json(text: str) -> Any:
    """One value, or a ValueError that says why not. NaN and Infinity, which Python writes, read as null."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg} (column {error.pos + 1})") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    # Most text plainly passes both checks, and testing the text is much faster than walking the value.
    if _ESCAPED_SURROGATE.search(text) or text.count("[") + text.count("{") > MAX_DEPTH:
        _check(value)
    return value


def _check(value: Any) -> None:
    """Refuses deep nesting and lone surrogates here, so that no later code has to handle them."""
    level, depth = [value], 0
    while nested := [item for item in level if isinstance(item, dict | list)]:
        if (depth := depth + 1) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise ValueError("the text holds half of a surrogate pair, which is not Unicode") from None


def _without_pages(values: _Values) -> _Values:
    """The APIs of Langfuse, Helicone and LiteLLM give their rows in pages, under `data`."""
    for line, value in values:
        rows = value.get("data") if type(value) is dict else None
        if type(rows) is list and len(value) > 1 and value.keys() <= _PAGE_FIELDS:
            yield from ((line, row) for row in rows)
        else:
            yield line, value


def _line_values(lines: Lines, file: str, on_bad: OnBad) -> _Values:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            value = parse_json(line)
        except ValueError as error:
            on_bad(BadRow(file, number, str(error)))
        else:
            yield number, value


def _document_values(lines: Lines, file: str, is_array: bool, max_bytes: int) -> _Values:
    """Each value with its last line. An error ends the file, since the next value's start is unknown."""
    number = size = 0
    values = ijson.sendable_list()
    # The C backend would silently replace a lone surrogate with "?".
    parser = ijson.get_backend("python").items_coro(
        values, "item" if is_array else "", multiple_values=not is_array, use_float=True
    )
    try:
        for number, line in lines:
            if (size := size + len(line)) > max_bytes:
                raise BadRow(file, number, f"the value is over the limit of {format_size(max_bytes)}")
            if line:
                parser.send(line.encode())
            for value in values:
                _check(value)
                size = 0
                yield number, value
            values.clear()
        parser.close()
        yield from ((number, value) for value in values)
    except InputError:
        raise
    except (ijson.JSONError, ValueError) as error:
        raise BadRow(file, number, f"not valid JSON: {str(error)[:200]}") from None
    finally:
        with suppress(ijson.JSONError, ValueError):  # reading may have stopped before the end
            parser.close()
