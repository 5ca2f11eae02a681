"""Reads the rows of a file in any supported format."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeVar

from rehit.core.errors import InputError
from rehit.files.columns import Columns, MissingColumn, Names
from rehit.files.delimited import delimited_rows
from rehit.files.json_rows import json_rows
from rehit.files.parquet import parquet_rows
from rehit.files.rows import BadRow, OnBad, Row, stop
from rehit.files.source import Progress, Source, StrPath, open_source, suffix_of
from rehit.files.text import MAX_LINE_BYTES, encoding_of, lines_of
from rehit.files.workbook import workbook_rows

Format = Literal["json", "csv", "xlsx", "parquet"]

FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
}
_OPENINGS: dict[Format, str] = {"json": r'\s*(\[\s*)?\{\s*"', "xlsx": "PK\3\4", "parquet": "PAR1"}
_UNSUPPORTED = (".xls", ".ods", ".pdf", ".arrow", ".feather")


Parsed = TypeVar("Parsed")


class TableOptions(NamedTuple):
    """How the user wants a file read: `--encoding`, `--column` and `--skip-bad-rows`."""

    encoding: str | None = None
    chosen: Mapping[str, str] = {}
    on_bad: OnBad = stop


AS_IT_IS = TableOptions()


def parse_rows(
    path: StrPath,
    parse: Callable[[Row], Parsed],
    options: TableOptions,
    required: Names,
    optional: Names | None = None,
) -> Iterator[Parsed]:
    """Applies `parse` to each row. If it raises BadRow, the row is handled like an unreadable one."""
    encoding, chosen, on_bad = options
    try:
        for row in read_rows(path, required, optional, chosen=chosen, encoding=encoding, on_bad=on_bad):
            try:
                yield parse(row)
            except BadRow as error:
                on_bad(error)
    except MissingColumn as error:
        first = next(iter(required))
        hint = f"Name the columns, as in --column {first}=HEADING, or without headings --column {first}=1"
        raise InputError(f"{error}. {hint}") from None


def format_of(source: Source) -> Format | None:
    """The suffix decides. Without a known one, as on a pipe, the first bytes do. None means other text."""
    suffix = suffix_of(source.name)
    if suffix in _UNSUPPORTED:
        raise InputError(f"{source.name}: rehit does not read {suffix} files. Save it as .xlsx or CSV")
    start = source.head.decode(encoding_of(source, None), "replace")
    return FORMATS.get(suffix) or next((kind for kind in _OPENINGS if re.match(_OPENINGS[kind], start)), None)


def read_rows(
    path: StrPath,
    required: Names | None = None,
    optional: Names | None = None,
    *,
    chosen: Mapping[str, str] = {},
    name: str | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
    on_bad: OnBad = stop,
    only_wanted: bool = False,
    max_line_bytes: int = MAX_LINE_BYTES,
) -> Iterator[Row]:
    """Stream the rows of JSON Lines, a JSON array, CSV, TSV, .xlsx or Parquet, compressed or not.

    `required` and `optional` map the caller's name for a column to its aliases. Letter case, spaces, `_`
    and `-` are ignored. A matched column takes the caller's name; the others keep their own, or may be
    left out under `only_wanted`. A row that cannot be read goes to `on_bad`, which raises it by default.
    `chosen` has the user's own choice of columns, which goes before the aliases.
    `name` replaces the path in messages and in choosing the format. An empty file has no rows.
    """
    columns = Columns(required or {}, optional or {}, chosen)
    with open_source(path, name, progress) as source:
        format = format_of(source)
        if format == "xlsx":
            yield from workbook_rows(source, columns, on_bad)
        elif format == "parquet":
            yield from parquet_rows(source, columns, only_wanted)
        else:
            read = json_rows if format == "json" else delimited_rows
            lines = lines_of(source, encoding, on_bad, max_line_bytes)
            yield from read(lines, source.name, columns, on_bad, max_line_bytes)
