"""Builds the body of a request from a row's fields. Their names decide what kind of row it is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rehit.files.rows import Row, fields_found
from rehit.protocols.base import Resemblance
from rehit.protocols.registry import guess_api
from rehit.replay.rows import cells, exports
from rehit.replay.rows.cells import Messages, unpacked
from rehit.replay.rows.fields import (
    DIALOGUES,
    JSON_CELLS,
    METADATA,
    PARAMETERS,
    QUESTIONS,
    SAMPLING,
    is_log_row,
)
from rehit.replay.rows.metadata import decoded

UNNAMED_MODEL = "unnamed"

_CHAT_COLUMNS = ("model", "system", "parameters", *SAMPLING, *JSON_CELLS)
_NO_VALUE = (None, "inf", "Infinity")  # how Langfuse logs a limit that was not set


class Body(NamedTuple):
    fields: dict[str, Any]
    route: Row | None = None  # where to look for a path and headers
    is_turn: bool = False  # of a dialogue, which has an answer for each turn
    answer: str | None = None


def bodies_in(row: Row, model: str, is_json: bool) -> tuple[list[Body], tuple[str, ...]]:
    """A row's requests, and the columns that they were made of."""
    fields = row.fields
    for name in ("request", "params", "body"):
        inner = unpacked(row, name, dict) if cells.holds_object(fields.get(name)) else {}
        # Beside `messages`, such a field may hold only the other parameters.
        if inner and ("messages" not in fields or inner.keys() & {"body", guess_api(inner).prompt_field}):
            return [_wrapped(row, inner)], (name,)
    # A row with JSON types is a request body. A workbook's numbers and dates do not make it one.
    is_typed = is_json or any(
        isinstance(value, dict | list) if row.unit == "row" else not isinstance(value, str)
        for value in fields.values()
    )
    is_log = is_log_row(fields)
    if "call_type" in fields and not decoded(fields.get("messages")):
        exports.check_has_prompt(row, b"")
    if is_log and (found := _logged_prompt(row, model, is_typed)):
        return found
    if "messages" in fields and not is_typed:
        return [Body(_chat(row, model, unpacked(row, "messages", list)), row)], ("messages", *_CHAT_COLUMNS)
    if "messages" in fields or (is_typed and "model" in fields and ("prompt" in fields or "input" in fields)):
        return _bare(row, model, is_log)
    for name in QUESTIONS:
        if name in fields:
            body = _chat(row, model, cells.question_in(row, name))
            if "embed" in body["model"].lower():
                return [Body({"model": body["model"], "input": row.text(name)})], ("model", name)
            instruction = ("instruction",) if name == "input" else ()
            return [Body(body)], (name, *instruction, "context", "history", *_CHAT_COLUMNS)
    for name in DIALOGUES:
        if name in fields:
            return _dialogue(row, model, unpacked(row, name, list)), (name, *_CHAT_COLUMNS)
    if is_typed and guess_api(fields).recognises(fields) is Resemblance.DISTINCT:
        return _bare(row, model, is_log)
    if "custom_id" in fields and ("answer" in fields or "result" in fields):
        raise row.error("this is a batch's output. The requests are in its input file")
    raise row.error(
        "no request is here: a row needs one of messages, body, question, prompt, text or hash_ids. "
        f"{fields_found(list(row.headings or fields))}. Name its column, as in --column question=HEADING"
    )


def _wrapped(row: Row, inner: dict[str, Any]) -> Body:
    """`inner` is a body, or an HTTP request that holds one."""
    if isinstance(body := decoded(inner.get("body")), dict):
        route = Row(row.fields | inner, row.file, row.line, row.unit)
        # The headers that LiteLLM logs are those of the call to its proxy, and not to the provider.
        return Body(exports.without_proxy_fields(row, body), row if "call_type" in row.fields else route)
    return Body(exports.without_proxy_fields(row, inner), row)


def _logged_prompt(row: Row, model: str, is_typed: bool) -> tuple[list[Body], tuple[str, ...]] | None:
    """Tracing tools log the messages, the inputs to embed, or most of a body, in one field."""
    name = next((name for name in ("messages", "input", "prompt") if row.has(name)), "")
    value, columns = decoded(row.fields.get(name)), (name, *_CHAT_COLUMNS)
    if value and exports.is_embedding(row):
        inputs = value if isinstance(value, list) else [value]
        inputs = [each.get("content") if isinstance(each, dict) else each for each in inputs]
        body = _parameters(row) | {"model": _model(row, model), "input": inputs}
        return [Body(body)], ("model", name, "parameters")
    match value:
        case {"messages": list(messages)}:
            return [Body(_chat(row, model, messages) | dict[str, Any](value), row)], columns
        case [{"role": _}, *_] if name != "messages" and not (is_typed and "instructions" in row.fields):
            return [Body(_chat(row, model, value), row)], columns
        case str() if "parameters" in row.fields or "call_type" in row.fields:
            return [Body(_chat(row, model, [{"role": "user", "content": value}]), row)], columns
    return None


def _bare(row: Row, model: str, is_log: bool) -> tuple[list[Body], tuple[str, ...]]:
    """Every field of a body counts. A log has fields of its own, so there only the known ones do."""
    columns = tuple(name for name in row.fields if (name in PARAMETERS if is_log else name not in METADATA))
    # A log has a column for a parameter even where a request did not give it.
    body = {name: row.fields[name] for name in columns if not is_log or row.fields[name] is not None}
    if "messages" in row.fields:
        body["messages"] = unpacked(row, "messages", list)
    body = _parameters(row) | body
    if not (api := guess_api(body)).model_in(api.usual_path):
        body.setdefault("model", model or UNNAMED_MODEL)
    return [Body(body, row)], (*columns, "parameters", "params")


def _model(row: Row, model: str) -> str:
    return row.text("model") if row.has("model") else model or UNNAMED_MODEL


def _parameters(row: Row) -> dict[str, Any]:
    given = decoded(row.fields.get("parameters") or row.fields.get("params"))
    if not isinstance(given, dict):
        return {}
    given = {name: value for name, value in given.items() if value not in _NO_VALUE and value != {}}
    cells_of = Row(given, row.file, row.line, row.unit)
    numbers = _sampling(cells_of, [name for name in SAMPLING if isinstance(given.get(name), str)])
    return exports.without_proxy_fields(row, given | numbers)


def _sampling(row: Row, names: Sequence[str]) -> dict[str, float]:
    """A table holds numbers as text, and so do some of Langfuse's integrations."""
    return {
        name: row.integer(name) if name in ("max_tokens", "seed") else row.number(name)
        for name in names
        if row.has(name)
    }


def _chat(row: Row, model: str, messages: Messages) -> dict[str, Any]:
    body: dict[str, Any] = _parameters(row) | {"model": _model(row, model)} | _sampling(row, SAMPLING)
    for name, kind in JSON_CELLS.items():
        cell = row.fields.get(name)
        if isinstance(cell, kind) or (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
            body[name] = unpacked(row, name, kind)
    system = [{"role": "system", "content": row.text("system")}] if row.has("system") else []
    return body | {"messages": [*system, *messages]}


def _dialogue(row: Row, model: str, turns: list[Any]) -> list[Body]:
    """A request for each of the user's turns."""
    messages = cells.messages_in(row, turns)
    answers = [message["content"] or None for message in messages[1:]] + [None]
    bodies = [
        Body(_chat(row, model, messages[: at + 1]), is_turn=True, answer=answers[at])
        for at, message in enumerate(messages)
        if message["role"] == "user"
    ]
    if not bodies:
        raise row.error("the dialogue has no turn by the user")
    return bodies
