"""Excel workbooks (.xlsx)."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from rehit.core.errors import InputError, RehitError
from rehit.core.extras import needs_extra
from rehit.core.units import format_size
from rehit.files.columns import HEADER_ROWS, Columns, Record, is_blank
from rehit.files.rows import OnBad, Row
from rehit.files.source import Source

MAX_WORKBOOK_BYTES = 1_000_000_000  # unpacked


def workbook_rows(source: Source, columns: Columns, on_bad: OnBad) -> Iterator[Row]:
    """The rows of every visible sheet that has the required columns, or else of the likeliest sheet."""
    try:
        with closing(_open(source)) as book:
            tables = []
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some writers declare a smaller range than they fill
                header = columns.find_header(list(islice(_records(sheet), HEADER_ROWS)))
                if header and sheet.sheet_state == "visible":
                    tables.append((sheet, header))
            fitting = [
                pair for pair in tables if columns.required and not columns.mismatch(tuple(pair[1].cells))
            ]
            likeliest = sorted(tables, key=lambda pair: (-pair[1].matched, -pair[1].width))[:1]
            for sheet, header in fitting or likeliest:
                file = f"{source.name}, sheet {sheet.title!r}" if len(tables) > 1 else source.name
                yield from columns.rows(header, _records(sheet), file, on_bad, "row")
    except RehitError:
        raise
    except Exception as error:  # openpyxl lets through whatever its XML and zip readers raise
        raise InputError(f"{source.name} is a damaged workbook: {error}") from error


def _open(source: Source) -> Any:
    data = io.BytesIO(source.stream.read(MAX_WORKBOOK_BYTES))
    with zipfile.ZipFile(data) as archive:
        members = archive.infolist()
    if not any(member.filename.startswith("xl/workbook.xml") for member in members):
        raise InputError(
            f"{source.name} is a zip archive but not an .xlsx workbook. Unpack it, or save it as CSV"
        )
    if sum(member.file_size for member in members) > MAX_WORKBOOK_BYTES:
        raise InputError(f"{source.name} unpacks to over {format_size(MAX_WORKBOOK_BYTES)}. Save it as CSV")
    with needs_extra("excel", "Reading a workbook"):
        import openpyxl
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles that it cannot read
        return openpyxl.load_workbook(data, read_only=True, data_only=True)


def _records(sheet: Any) -> Iterator[Record]:
    for number, values in enumerate(sheet.iter_rows(min_row=1, values_only=True), start=1):
        if not is_blank(values):
            yield number, [_cell(value) for value in values]


def _cell(value: Any) -> Any:
    # Excel writes a carriage return as _x000D_.
    return value.replace("_x000D_", "").replace("\r\n", "\n") if isinstance(value, str) else value
