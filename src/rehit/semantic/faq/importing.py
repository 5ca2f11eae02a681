"""Pins the rows of a table of questions and answers."""

from collections.abc import Callable, Collection, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rehit.core.entry import Entry, Layer, Scope, Selector
from rehit.core.errors import InputError, StoreError
from rehit.files.reading import AS_IT_IS, TableOptions, parse_rows
from rehit.files.rows import Row
from rehit.pipeline.exchange import Call, Request
from rehit.protocols.base import BadRequest
from rehit.protocols.registry import api_named
from rehit.semantic.faq.pinned import audiences_of, conversation_of
from rehit.semantic.faq.rows import ANY, FaqRow, faq_entry, tidied
from rehit.semantic.records import FORMAT, record_key
from rehit.stores.tiered.store import TieredStore

if TYPE_CHECKING:
    from rehit.semantic.embedders.base import Embedder

_COLUMNS = {
    "question": ("questions", "q", "prompt", "query", "input", "faq"),
    "answer": ("answers", "a", "response", "reply", "completion", "output"),
}
_BATCH = 500


class PinScope(NamedTuple):
    """Which requests the pinned rows answer. A tenant, a model or the system prompt may be `*`."""

    tenants: Sequence[str]
    models: Sequence[str]
    system: str
    tags: tuple[str, ...] = ()


def read_faq(path: Path, table: TableOptions = AS_IT_IS) -> dict[str, str]:
    """Returns the answer to each question. The whole file is checked before any row is pinned."""
    answers: dict[str, str] = {}
    lines: dict[str, int] = {}

    def add(row: Row) -> None:
        question, answer = tidied(row.text("question")), row.text("answer").replace("\r\n", "\n")
        if answers.setdefault(question, answer) != answer:
            raise row.error(f"this question has another answer on line {lines[question]}")
        lines.setdefault(question, row.line)

    if not list(parse_rows(path, add, table, _COLUMNS)):
        raise InputError(f"{path} has no rows of a question and an answer")
    return answers


def pin_rows(
    store: TieredStore,
    answers: dict[str, str],
    pin_scope: PinScope,
    embedder: "Embedder | None" = None,
    advance: Callable[[int], None] = lambda _: None,
) -> int:
    """Returns the number of entries stored. Without `embedder`, each gateway embeds the rows at start."""
    questions, count = list(answers), 0
    for start in range(0, len(questions), _BATCH):
        batch, entries = questions[start : start + _BATCH], []
        for question in batch:
            row, now = _row(question, pin_scope.system, embedder), store.clock()
            for tenant, model in product(pin_scope.tenants, pin_scope.models):
                entries.append(faq_entry(row, answers[question], tenant, model, pin_scope.tags, now))
        taken = store.restore(entries)
        count += sum(taken)
        if not all(taken):
            question = entries[taken.index(False)].meta["question"]
            raise StoreError(f"No room to pin {question[:60]!r}, after {count} entries. Raise --max-size")
        advance(len(batch))
    return count


def _row(question: str, system: str, embedder: "Embedder | None") -> FaqRow:
    space, vector = None, b""
    if embedder is not None and embedder.reads_whole(question):
        from rehit.semantic.vectors import packed

        space, vector = embedder.space, packed(embedder.embed([question])[0])
    return FaqRow(faq=FORMAT, question=question, system=tidied(system), space=space, vector=vector)


def drop_superseded(store: TieredStore, questions: Collection[str], pin_scope: PinScope) -> int:
    """Deletes and counts the cached answers that would hide the rows, if their requests were stored."""
    keys = [
        entry.key
        for model in ([None] if ANY in pin_scope.models else pin_scope.models)
        for entry in store.scan(Selector(layer=Layer.ANSWER, model=model))
        if not entry.pinned and _is_answered(entry, questions, pin_scope)
    ]
    if keys:
        store.delete([*keys, *map(record_key, keys)])
    return len(keys)


def _is_answered(entry: Entry, questions: Collection[str], pin_scope: PinScope) -> bool:
    api = api_named(str(entry.meta.get("api")))
    if api is None or entry.request is None:
        return False
    try:
        query = api.parse(entry.request, {}, path=str(entry.meta.get("path", "")))
    except BadRequest:
        return False
    call = Call(Request("POST", "", "", [], entry.request), Scope(entry.tenant), api, query)
    conversation = conversation_of(call)
    if conversation is None or tidied(conversation.question) not in questions:
        return False
    return any(
        tenant in pin_scope.tenants and system == tidied(pin_scope.system)
        for tenant, _, system in audiences_of(call, conversation)
    )
