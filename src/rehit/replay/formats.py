"""Reads requests from a log or a table. A row's field names decide what kind of request it holds."""

import os
import re
from base64 import b64decode
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import msgspec

from rehit.core.entry import OVERHEAD_BYTES
from rehit.core.errors import InputError
from rehit.core.prices import Usage
from rehit.files.dates import DayFirst, day_comes_first
from rehit.files.reading import AS_IT_IS, FORMATS, TableOptions, format_of, read_rows
from rehit.files.rows import BadRow, Row, excerpt
from rehit.files.source import Progress, StrPath, open_source, suffix_of
from rehit.files.text import MAX_LINE_BYTES, lines_of
from rehit.protocols.json_text import dumps
from rehit.protocols.registry import batch_api, guess_api
from rehit.replay.log import LOG_VERSION, LogRecord
from rehit.replay.rows import cells, exports
from rehit.replay.rows.bodies import bodies_in
from rehit.replay.rows.cells import unpacked
from rehit.replay.rows.fields import (
    COLUMNS,
    METADATA,
    QUESTIONS,
    ColumnSurvey,
)
from rehit.replay.rows.metadata import answer_in, has_failed, usage_in

_TYPICAL_ANSWER_BYTES = 1500
_HEADINGS = {*QUESTIONS, *COLUMNS["question"], "messages", "request"}


class Logged(msgspec.Struct, gc=False):
    """One request from a file, with whatever the file records about its answer."""

    path: str
    body: bytes
    headers: dict[str, str] = {}
    tenant: str = ""
    time: float | None = None
    time_problem: str = ""
    bypass: str = ""
    failed: bool = False
    answer: str | None = None
    label: str = ""  # requests with the same label have the same answer
    answer_bytes: int = 0
    usage: Usage | None = None
    cost: float = 0.0
    seconds: float = 0.0
    row: Row | None = None
    columns: Collection[str] = ()  # those that the request was made of

    @property
    def entry_bytes(self) -> int:
        """What its entry would count toward the store's limit."""
        return OVERHEAD_BYTES + len(self.body) + (self.answer_bytes or _TYPICAL_ANSWER_BYTES)

    def error(self, cause: str) -> InputError:
        return self.row.error(cause) if self.row else InputError(cause)


class Blocks(msgspec.Struct, gc=False):
    """A request in a Mooncake trace. Each id is a hash of the prompt up to the end of one block."""

    ids: list[int | str]
    num_tokens: int
    row: Row


def read_requests(
    path: StrPath,
    model: str = "",
    table: TableOptions = AS_IT_IS,
    *,
    day_first: bool | None = None,
    progress: Progress | None = None,
    survey: ColumnSurvey | None = None,
) -> Iterator[Logged | Blocks]:
    """`model` is for the rows that name none. Without `day_first`, the file's own dates give their order."""
    is_json, survey = FORMATS.get(suffix_of(str(path))) == "json", survey or ColumnSurvey()

    @cache
    def date_order() -> bool | None:
        if day_first is not None or not os.path.isfile(path):  # a pipe cannot be read twice
            return day_first
        rows = _rows(path, table._replace(on_bad=lambda _: None), None)
        return day_comes_first(str(row.fields.get("time")) for row in rows)

    for row in _rows(path, table, progress):
        try:
            requests = requests_in(row, model, is_json, date_order)
        except BadRow as error:
            table.on_bad(error)
            continue
        if not requests:
            survey.num_other_rows += 1
        elif isinstance(first := requests[0], Logged) and first.columns:
            survey.note(row, first.columns)
            survey.num_cut_rows += exports.is_cut(row, first.body)
        yield from requests


def _rows(path: StrPath, table: TableOptions, progress: Progress | None) -> Iterator[Row]:
    encoding, chosen, on_bad = table
    if suffix_of(str(path)) == ".txt" and not chosen:
        with open_source(path, progress=progress) as source:
            lines = (pair for pair in lines_of(source, encoding, on_bad, MAX_LINE_BYTES) if pair[1].strip())
            if not format_of(source) and (first := next(lines, None)) and not _is_header(first[1]):
                for number, line in chain([first], lines):
                    yield Row({"question": line}, source.name, number)
                return
    yield from read_rows(
        path, None, COLUMNS, chosen=chosen, encoding=encoding, progress=progress, on_bad=on_bad
    )


def _is_header(line: str) -> bool:
    """Spreadsheets save tables as .txt too."""
    return "\t" in line or any(cell.strip(' "\n').lower() in _HEADINGS for cell in re.split("[,;|]", line))


def requests_in(
    row: Row, model: str = "", is_json: bool = True, day_first: DayFirst = lambda: None
) -> list[Logged] | list[Blocks]:
    if "hash_ids" in row.fields:
        return [_blocks(row)]
    if "rehit_log" in row.fields:
        return [_recorded(row)]
    if exports.is_other_step(row) or exports.is_refused_call(row):
        return []
    bodies, columns = bodies_in(row, model, is_json)
    requests = [_with_metadata(row, body.fields, model, day_first) for body in bodies]
    for logged, body in zip(requests, bodies, strict=True):
        exports.check_has_prompt(row, logged.body)
        logged.columns = columns
        if body.route is not None:
            _add_route(body.route, logged)
        if body.is_turn:
            logged.answer = body.answer
    if len(requests) > 1:  # the row's cost, time, usage and label cover the whole dialogue
        for logged in requests:
            logged.cost, logged.seconds = logged.cost / len(requests), logged.seconds / len(requests)
            logged.usage, logged.label = None, ""
    return requests


def _blocks(row: Row) -> Blocks:
    ids = unpacked(row, "hash_ids", list)
    if not all(type(block) in (int, str) or (type(block) is float and block % 1 == 0) for block in ids):
        raise row.error("'hash_ids' must hold whole numbers or texts")
    return Blocks(ids, cells.token_count(row, "input_length"), row)


def _recorded(row: Row) -> Logged:
    if row.fields["rehit_log"] != LOG_VERSION:
        version = excerpt(row.fields["rehit_log"])
        raise row.error(f"the log has version {version}, and this release of rehit reads {LOG_VERSION}")
    try:
        record = msgspec.convert(row.fields, LogRecord)
        body = b64decode(record.body_base64) if record.body is None else dumps(record.body)
    except ValueError as error:
        raise row.error(f"this is not a recorded request: {error}") from None
    copied = set(LogRecord.__struct_fields__) & set(Logged.__struct_fields__) - {"body"}
    return Logged(body=body, row=row, **{name: getattr(record, name) for name in copied})


def _add_route(row: Row, logged: Logged) -> None:
    fields = row.fields
    if api := batch_api(fields):
        logged.path = api.usual_path
    for name in ("url", "path"):
        if isinstance(address := fields.get(name), str) and address.startswith(("/", "http")):
            try:
                url = urlsplit(address.strip())
            except ValueError as error:
                raise row.error(f"{name!r} is not a URL: {error}") from None
            logged.path = f"{url.path}?{url.query}" if url.query else url.path
    if "headers" in fields and row.has("headers"):
        logged.headers = {name.lower(): str(value) for name, value in unpacked(row, "headers", dict).items()}


def _with_metadata(row: Row, body: dict[str, Any], model: str, day_first: DayFirst) -> Logged:
    fields, api = row.fields, guess_api(body)
    path = api.usual_path
    if api.model_in(path) and (model := row.text("model") if row.has("model") else model):
        path = api.with_model(path, model)  # the body of such an API does not name its model
    try:
        logged = Logged(path, dumps(body), row=row)
    except (TypeError, ValueError) as error:  # Parquet has types that JSON lacks
        raise row.error(f"the request cannot be written as JSON: {error}") from None
    if METADATA.keys().isdisjoint(fields):
        return logged
    try:
        logged.time = cells.timestamp_of(row, "time", day_first) if row.has("time") else None
    except BadRow as error:  # only the TTL analysis needs the time
        logged.time_problem = str(error)
    logged.tenant = row.text("tenant") if row.has("tenant") else ""
    logged.label = row.text("label") if row.has("label") else ""
    logged.cost = cells.amount_of(row, "cost")
    logged.seconds = cells.amount_of(row, "seconds") or cells.amount_of(row, "latency_ms") / 1000
    if not logged.seconds and logged.time and row.has("end_time"):
        with suppress(BadRow):
            logged.seconds = max(cells.timestamp_of(row, "end_time", day_first) - logged.time, 0)
    logged.answer, logged.usage, logged.failed = answer_in(row), usage_in(row, api), has_failed(row)
    return logged
