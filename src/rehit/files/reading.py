"""Rows from a file in any format that rehit reads. The content tells the format; the name only hints."""

from collections.abc import Iterator
from itertools import chain

from rehit.files.columns import Columns, Names
from rehit.files.delimited import delimited_rows
from rehit.files.json_rows import json_rows
from rehit.files.parquet import parquet_rows
from rehit.files.rows import OnBad, Row, stop
from rehit.files.source import Progress, StrPath, open_source, suffix_of
from rehit.files.text import MAX_LINE_BYTES, lines_of
from rehit.files.workbook import workbook_rows

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")


def read_rows(
    path: StrPath,
    required: Names | None = None,
    optional: Names | None = None,
    *,
    name: str | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
    on_bad: OnBad = stop,
    only_wanted: bool = False,
    max_line_bytes: int = MAX_LINE_BYTES,
) -> Iterator[Row]:
    """Stream the rows of JSON Lines, a JSON array, CSV, TSV, .xlsx or Parquet, compressed or not.

    `required` and `optional` map the caller's name for a column to its other names. Letter case, spaces,
    `_` and `-` do not count. A column so found takes the caller's name; the others keep their own, or may
    be left out under `only_wanted`. A row that cannot be read goes to `on_bad`, which raises it by default.
    `name` is what messages call the file. An empty file has no rows.
    """
    columns = Columns(required or {}, optional or {})
    with open_source(path, name, progress) as source:
        if source.head.startswith(b"PK\3\4"):
            yield from workbook_rows(source, columns, on_bad)
            return
        if source.head.startswith((b"PAR1\x15", b"PAR1\x19")):
            yield from parquet_rows(source, columns, only_wanted)
            return
        lines = lines_of(source, encoding, on_bad, max_line_bytes)
        opening = []
        for pair in lines:
            if pair[1].strip():
                opening.append(pair)
                if len(opening) > 1 or not pair[1].startswith("```"):
                    break
        if opening:
            read = json_rows if _is_json(source.name, opening[-1][1].strip()) else delimited_rows
            yield from read(chain(opening, lines), source.name, columns, on_bad, max_line_bytes)


def _is_json(name: str, first_line: str) -> bool:
    suffix = suffix_of(name)
    if suffix in TABLE_SUFFIXES:
        return first_line.startswith(('{"', '[{"'))
    return suffix in JSON_SUFFIXES or first_line.startswith(("{", "[{")) or first_line == "["
