"""CSV and its dialects: commas, tabs, semicolons or bars, below any title rows."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain

from rehit.files.columns import HEADER_ROWS, Columns, Record
from rehit.files.rows import BadRow, OnBad, Row
from rehit.files.text import Lines

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\0"  # never in a decoded line
_SAMPLE_BYTES = 1_000_000


def delimited_rows(lines: Lines, file: str, columns: Columns, on_bad: OnBad, max_bytes: int) -> Iterator[Row]:
    """The separator is the one that gives the best header row."""
    csv.field_size_limit(max(csv.field_size_limit(), max_bytes))
    sample = _sample(lines)
    headers = {
        separator: header
        for separator in _SEPARATORS
        if (header := columns.find_header(list(_records(sample, separator, file, on_bad, strict=False))))
    }
    if not headers:
        return
    separator, header = max(headers.items(), key=lambda item: item[1].rank)
    is_spaced = f"{separator} " in dict(sample)[header.line]
    if len(header.cells) == 1:
        separator = _NO_SEPARATOR  # with one column, a comma is part of the text
    body: Lines = chain((pair for pair in sample if pair[0] >= header.line), lines)
    if sample[0][1].startswith("```"):  # the closing Markdown fence would otherwise be read as a row
        body = (pair for pair in body if pair[1].strip() != "```")
    yield from columns.rows(header, _records(body, separator, file, on_bad, is_spaced), file, on_bad)


def _sample(lines: Lines) -> list[tuple[int, str]]:
    """The first lines, among which the header is looked for."""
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
    lines: Iterable[tuple[int, str]],
    separator: str,
    file: str,
    on_bad: OnBad,
    is_spaced: bool = True,
    strict: bool = True,
) -> Iterator[Record]:
    """The records that are not blank, each with the number of its first line."""
    taken: list[tuple[int, str]] = []  # the lines of the current record

    def texts() -> Iterator[str]:
        for pair in lines:
            taken.append(pair)
            yield pair[1]

    is_spaced = is_spaced and separator != "\t"
    reader = csv.reader(texts(), delimiter=separator, skipinitialspace=is_spaced, strict=strict)
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f'a quote is not closed, or text follows it ({error}). Inside quotes, write " as ""'
            if len(taken) > 1:  # skipping would drop every row that the open quote swallowed
                raise BadRow(file, taken[0][0], cause) from None
            if separator != "\t":
                on_bad(BadRow(file, taken[0][0], cause))
                continue
            cells = taken[0][1].removesuffix("\n").split("\t")  # standard TSV has no quoting
        if any(map(str.strip, cells)):
            yield taken[0][0], cells
