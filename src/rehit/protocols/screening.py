"""Everything that an answer says, for rules to read: text, thinking and tool arguments, in any API."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from rehit.protocols.base import STREAM, Answer
from rehit.protocols.framing import Framing
from rehit.protocols.json_text import loads

_BOOKKEEPING = frozenset(
    (
        "id item_id call_id object model type role status finish_reason native_finish_reason stop_reason "
        "provider service_tier system_fingerprint signature encrypted_content obfuscation logprobs usage "
        "responseId modelVersion thoughtSignature finishReason stopReason toolUseId created_at done_reason"
    ).split()
)
_POSITIONS = ("index", "output_index", "content_index", "summary_index", "contentBlockIndex")

_Fields = defaultdict[tuple[object, ...], list[str]]


def all_text(answer: Answer, framing: Framing | None) -> str:
    """A stream's pieces are joined field by field, so a secret that spans two chunks is still seen."""
    documents = [answer.body]
    is_stream = answer.form.startswith(STREAM) or (framing and framing.is_stream(answer.content_type))
    if framing and is_stream and framing.could_be_stream(answer.body):
        documents = [data for _, data in framing.events(answer.body)] or documents
    fields: _Fields = defaultdict(list)
    for number, document in enumerate(documents):
        if document.strip() == b"[DONE]":
            continue
        with suppress(ValueError, RecursionError):
            if isinstance(value := loads(document), dict):  # a plain transcript such as `42` also parses
                _collect(value, (), fields)
                continue
        fields[number,].append(document.decode("utf-8", "replace"))
    return "\n".join(filter(None, map("".join, fields.values())))


def _collect(value: object, path: tuple[object, ...], fields: _Fields) -> None:
    if isinstance(value, str):
        fields[path].append(value)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            is_numbered = isinstance(item, dict) and "index" in item
            _collect(item, path if is_numbered else (*path, str(position)), fields)
    elif isinstance(value, dict):
        path += tuple(str(value[name]) for name in _POSITIONS if name in value)
        for name, item in value.items():
            if name in ("input", "args", "arguments") and not isinstance(
                item, str
            ):  # a tool's arguments, where every name is content
                fields[*path, name].append("\n".join(strings_in(item)))
            elif name not in _BOOKKEEPING:
                _collect(item, (*path, name), fields)


def strings_in(value: object) -> Iterator[str]:
    """Every text in a JSON value, with its escapes undone. Names and numbers count as text."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, Mapping):
            pending += (*item.keys(), *item.values())
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, int) and not isinstance(item, bool):
            yield str(item)
