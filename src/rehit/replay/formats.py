"""Reads requests from a log or a table. A row's field names decide what kind of request it holds."""

import re
from base64 import b64decode
from collections.abc import Iterator
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import msgspec

from rehit.core.entry import OVERHEAD_BYTES
from rehit.core.errors import InputError
from rehit.core.prices import Usage
from rehit.files.reading import FORMATS, format_of, read_rows
from rehit.files.rows import BadRow, OnBad, Row, excerpt, fields_found, stop
from rehit.files.source import Progress, StrPath, open_source, suffix_of
from rehit.files.text import MAX_LINE_BYTES, lines_of
from rehit.protocols.base import Resemblance
from rehit.protocols.json_text import dumps
from rehit.protocols.registry import batch_api, guess_api
from rehit.replay import cells
from rehit.replay.cells import Messages, unpacked
from rehit.replay.log import LOG_VERSION, LogRecord

UNNAMED_MODEL = "unnamed"

_TYPICAL_ANSWER_BYTES = 1500
_QUESTIONS = "question prompt text query input instruction message content q body".split()
_SAMPLING = ("temperature", "top_p", "max_tokens", "seed")
_JSON_CELLS = {"tools": list, "response_format": dict}
_DIALOGUES = ("turns", "history", "conversations", "conversation")
# Fields that describe a request and are not part of it, each with its aliases.
_METADATA = {
    "time": ("timestamp", "created_at", "date", "datetime", "ts"),
    "tenant": ("tenant_id",),
    "answer": ("response", "completion", "output", "reply"),
    "label": ("intent",),
    "cost": ("cost_usd",),
    "seconds": ("latency_s", "latency_seconds"),
    "latency_ms": ("duration_ms",),
    "input_length": ("input_tokens", "prompt_tokens"),
    "output_length": ("output_tokens", "completion_tokens"),
    **dict.fromkeys(("usage", "headers", "path", "url", "method", "id", "request_id", "custom_id"), ()),
    **dict.fromkeys(("latency", "duration", "status", "status_code"), ()),
}
_COLUMNS = {
    **_METADATA,
    **dict.fromkeys((*_QUESTIONS, *_SAMPLING, "model", "messages", "request", "hash_ids"), ()),
    **dict.fromkeys((*_JSON_CELLS, *_DIALOGUES, "context"), ()),
    "question": ("questions", "user_query", "user_message", "user_prompt", "utterance"),
    "system": ("system_prompt",),
}
_HEADINGS = {*_QUESTIONS, *_COLUMNS["question"], "messages", "request"}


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
    *,
    encoding: str | None = None,
    progress: Progress | None = None,
    on_bad: OnBad = stop,
) -> Iterator[Logged | Blocks]:
    """`model` is for the rows that name none."""
    suffix = suffix_of(str(path))
    for row in _rows(path, suffix, encoding, progress, on_bad):
        try:
            yield from requests_in(row, model, is_json=FORMATS.get(suffix) == "json")
        except BadRow as error:
            on_bad(error)


def _rows(
    path: StrPath, suffix: str, encoding: str | None, progress: Progress | None, on_bad: OnBad
) -> Iterator[Row]:
    if suffix == ".txt":
        with open_source(path, progress=progress) as source:
            lines = (pair for pair in lines_of(source, encoding, on_bad, MAX_LINE_BYTES) if pair[1].strip())
            if not format_of(source) and (first := next(lines, None)) and not _is_header(first[1]):
                for number, line in chain([first], lines):
                    yield Row({"question": line}, source.name, number)
                return
    yield from read_rows(path, optional=_COLUMNS, encoding=encoding, progress=progress, on_bad=on_bad)


def _is_header(line: str) -> bool:
    """Spreadsheets save tables as .txt too."""
    return "\t" in line or any(cell.strip(' "\n').lower() in _HEADINGS for cell in re.split("[,;|]", line))


def requests_in(row: Row, model: str = "", is_json: bool = True) -> list[Logged] | list[Blocks]:
    fields = row.fields
    if "hash_ids" in fields:
        return [_blocks(row)]
    if "rehit_log" in fields:
        return [_recorded(row)]
    for name in ("request", "params", "body"):
        if cells.holds_object(fields.get(name)):
            return [_with_route(row, _with_metadata(row, unpacked(row, name, dict)))]
    # A row with JSON types is a request body. A workbook's numbers and dates do not make it one.
    is_typed = is_json or any(
        isinstance(value, dict | list) if row.unit == "row" else not isinstance(value, str)
        for value in fields.values()
    )
    if "messages" in fields or (is_typed and "model" in fields and ("prompt" in fields or "input" in fields)):
        if is_typed:
            body = {name: value for name, value in fields.items() if name not in _METADATA}
            if "messages" in fields:
                body["messages"] = unpacked(row, "messages", list)
        else:
            body = _chat(row, model, unpacked(row, "messages", list))
        if not (api := guess_api(body)).model_in(api.usual_path):
            body.setdefault("model", model or UNNAMED_MODEL)
        return [_with_route(row, _with_metadata(row, body))]
    for name in _QUESTIONS:
        if name in fields:
            body = _chat(row, model, cells.question_in(row, name))
            if "embed" in body["model"].lower():
                body = {"model": body["model"], "input": row.text(name)}
            return [_with_metadata(row, body)]
    for name in _DIALOGUES:
        if name in fields:
            return _dialogue(row, model, unpacked(row, name, list))
    if is_typed and guess_api(fields).recognises(fields) is Resemblance.DISTINCT:
        body = {name: value for name, value in fields.items() if name not in _METADATA}
        return [_with_route(row, _with_metadata(row, body))]
    if "custom_id" in fields and ("answer" in fields or "result" in fields):
        raise row.error("this is a batch's output. The requests are in its input file")
    wanted = "messages, body, question, prompt, text or hash_ids"
    raise row.error(f"no request is here: a row needs one of {wanted}. {fields_found(list(fields))}")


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


def _chat(row: Row, model: str, messages: Messages) -> dict[str, Any]:
    body: dict[str, Any] = {"model": row.text("model") if row.has("model") else model or UNNAMED_MODEL}
    for name in _SAMPLING:
        if name in row.fields and row.has(name):
            body[name] = row.integer(name) if name in ("max_tokens", "seed") else row.number(name)
    for name, kind in _JSON_CELLS.items():
        cell = row.fields.get(name)
        if isinstance(cell, kind) or (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
            body[name] = unpacked(row, name, kind)
    system = [{"role": "system", "content": row.text("system")}] if row.has("system") else []
    return body | {"messages": [*system, *messages]}


def _dialogue(row: Row, model: str, turns: list[Any]) -> list[Logged]:
    """A request for each of the user's turns."""
    messages = cells.messages_in(row, turns)
    requests = []
    for at, message in enumerate(messages):
        if message["role"] == "user":
            requests.append(_with_metadata(row, _chat(row, model, messages[: at + 1])))
            requests[-1].answer = (messages[at + 1]["content"] or None) if at + 1 < len(messages) else None
    if not requests:
        raise row.error("the dialogue has no turn by the user")
    if len(requests) > 1:  # the row's cost, time, usage and label cover the whole dialogue
        for logged in requests:
            logged.cost, logged.seconds = logged.cost / len(requests), logged.seconds / len(requests)
            logged.usage, logged.label = None, ""
    return requests


def _with_route(row: Row, logged: Logged) -> Logged:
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
    return logged


def _with_metadata(row: Row, body: dict[str, Any]) -> Logged:
    fields, api = row.fields, guess_api(body)
    try:
        logged = Logged(api.usual_path, dumps(body), row=row)
    except (TypeError, ValueError) as error:  # Parquet has types that JSON lacks
        raise row.error(f"the request cannot be written as JSON: {error}") from None
    if _METADATA.keys().isdisjoint(fields):
        return logged
    try:
        logged.time = cells.timestamp_of(row) if row.has("time") else None
    except BadRow as error:  # only the TTL analysis needs the time
        logged.time_problem = str(error)
    logged.tenant = row.text("tenant") if row.has("tenant") else ""
    logged.label = row.text("label") if row.has("label") else ""
    logged.cost = cells.amount_of(row, "cost")
    logged.seconds = cells.amount_of(row, "seconds") or cells.amount_of(row, "latency_ms") / 1000
    answer = fields.get("answer")
    logged.answer = answer if isinstance(answer, str) and answer.strip() else None
    usage = fields.get("usage", answer.get("usage") if isinstance(answer, dict) else None)
    if isinstance(usage, dict):
        logged.usage = api.usage(usage)
    elif row.has("input_length") or row.has("output_length"):
        logged.usage = Usage(cells.token_count(row, "input_length"), cells.token_count(row, "output_length"))
    return logged
