"""Reads what a row says about a request's time, answer and cost."""

from contextlib import suppress
from typing import Any

from rehit.core.prices import Usage
from rehit.files.json_rows import parse_json
from rehit.files.rows import Row
from rehit.protocols.base import Api
from rehit.replay.rows.cells import token_count

_FAILURES = ("failure", "failed", "error")


def decoded(value: Any) -> Any:
    """A table, and some tools' JSON, hold objects and lists as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return parse_json(value)
    return value


def has_failed(row: Row) -> bool:
    status = str(row.fields.get("status", "")).strip().lower().removesuffix(".0")
    return status in _FAILURES or (len(status) == 3 and status.isdecimal() and status >= "400")


def answer_in(row: Row) -> str | None:
    """The text of the answer, which a log may hold as a whole reply or as a message."""
    cell = row.fields.get("answer")
    match reply := decoded(cell):
        case (
            {"choices": [{"message": {"content": text}}]}
            | {"choices": [{"text": text}]}
            | {"role": "assistant", "content": [{"text": text}]}
            | {"role": "assistant", "content": text}
        ):
            pass
        case _:
            text = None if isinstance(reply, dict) and (not reply or "usage" in reply) else cell
    return text if isinstance(text, str) and text.strip() else None


def usage_in(row: Row, api: Api) -> Usage | None:
    reply = decoded(row.fields.get("answer"))
    for counts in (decoded(row.fields.get("usage")), reply.get("usage") if isinstance(reply, dict) else None):
        if isinstance(counts, dict):
            if (usage := api.usage(counts)) and usage.total:
                return usage
            # Langfuse has names of its own, and a log's counts may be in another API's words.
            names = (
                ("input", "input_tokens", "prompt_tokens"),
                ("output", "output_tokens", "completion_tokens"),
            )
            inner = Row(counts, row.file, row.line, row.unit)
            usage = Usage(*(max(token_count(inner, name) for name in side) for side in names))
            if usage.total:
                return usage
    if row.has("input_length") or row.has("output_length"):
        return Usage(token_count(row, "input_length"), token_count(row, "output_length"))
    return None
