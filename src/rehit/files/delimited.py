"""CSV and its dialects: commas, tabs, semicolons or bars, below any title rows."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain

from rehit.core.units import format_size
from rehit.files.columns import HEADER_ROWS, Columns, Header, Record
from rehit.files.rows import BadRow, OnBad, Row
from rehit.files.text import Lines

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_SAMPLE_BYTES = 1_000_000


def delimited_rows(lines: Lines, file: str, columns: Columns, on_bad: OnBad, max_bytes: int) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), max_bytes))
    sample = _sample(lines)
    separators = _SEPARATORS
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0][1])):
        separators, sample = hint[1], sample[1:]
    is_fenced = bool(sample) and sample[0][1].startswith("```")  # pasted from a chat or a README
    headers: dict[str, Header] = {}
    for separator in separators:
        records = _records(iter(sample[is_fenced:]), separator, True, file, lambda _: None, max_bytes)
        if header := columns.find_header(list(records)):
            headers[separator] = header
    if not headers:
        return

    def merit(separator: str) -> tuple[int, int, int, int]:
        header = headers[separator]
        if header.matched:
            return header.matched, 0, -header.line, header.width
        # Commas in prose may give more cells than the true separator, but not as many in each row.
        return 0, header.num_alike * (header.width > 1), -header.line, header.width

    separator = max(headers, key=merit)
    header = headers[separator]
    is_spaced = separator != "\t" and f"{separator} " in dict(sample)[header.line]
    if len(header.cells) == 1:
        separator = _NO_SEPARATOR  # nothing tells which one the writer had in mind, so a line is one cell
    body: Lines = chain((pair for pair in sample if pair[0] >= header.line), lines)
    if is_fenced:
        body = (pair for pair in body if pair[1].strip() != "```")
    records = _records(body, separator, is_spaced, file, on_bad, max_bytes)
    yield from columns.rows(header, records, file, on_bad)


def _sample(lines: Lines) -> list[tuple[int, str]]:
    sample: list[tuple[int, str]] = []
    size = filled = 0
    for number, line in lines:
        if line.strip() or sample:
            sample.append((number, line))
            size, filled = size + len(line), filled + bool(line.strip())
        if filled >= HEADER_ROWS or size > _SAMPLE_BYTES:
            break
    return sample


def _records(
    lines: Lines, separator: str, is_spaced: bool, file: str, on_bad: OnBad, max_bytes: int
) -> Iterator[Record]:
    """Records that are not blank. After a broken quote, reading goes on from the next line."""
    returned: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    filler = f" \t\n\xa0{separator}"

    def following() -> tuple[int, str] | None:
        return returned.popleft() if returned else next(lines, None)

    def quoted(first: str) -> Iterator[str]:
        size = len(first)
        yield first
        while size <= max_bytes and (pair := following()):
            taken.append(pair)
            size += len(pair[1])
            yield pair[1]

    while pair := following():
        number, line = pair
        if '"' not in line:
            if line.strip(filler):
                cells = line.removesuffix("\n").split(separator)
                yield number, [cell.lstrip(" ") for cell in cells] if is_spaced else cells
            continue
        taken.clear()
        try:
            cells = next(
                csv.reader(quoted(line), delimiter=separator, skipinitialspace=is_spaced, strict=True)
            )
        except csv.Error:
            returned.extendleft(reversed(taken))
            if separator == "\t":  # many programs write tab-separated text with no quoting at all
                yield number, line.removesuffix("\n").split(separator)
                continue
            limit = f" within {format_size(max_bytes)}" * (
                sum(len(text) for _, text in taken) > max_bytes / 2
            )
            cause = f'a quote is not closed{limit}, or text follows it. Inside quotes, write " as ""'
            on_bad(BadRow(file, number, cause))
            continue
        if any(map(str.strip, cells)):
            yield number, cells
