"""What is asked of the semantic cache, and what it finds."""

import msgspec

from rehit.core.entry import Entry, Scope
from rehit.semantic.faq.rows import Audience
from rehit.semantic.records import History, Record


class UserQuestion(msgspec.Struct, kw_only=True):
    text: str
    key: str  # of its exact entry
    context: str  # names everything else in the request, exactly
    scope: Scope
    model: str = ""
    began_at: float = 0.0
    history: History | None = None  # where the earlier turns may match as a chain
    audiences: list[Audience] = []  # empty where no pinned row may answer
    max_error: float | None = None
    may_audit: bool = True


class LookupResult(msgspec.Struct, kw_only=True):
    detail: str
    asked: Record | None = None  # the question's own record, still without an answer
    entry: Entry | None = None  # what to serve or, in an audit, what would have been served
    matched: Record | None = None
    matched_text: str = ""
    similarity: float | None = None

    @property
    def is_hit(self) -> bool:
        return self.detail in ("semantic", "pinned")

    @property
    def is_audit(self) -> bool:
        return self.asked is not None and self.asked.role != "miss"


class UpstreamAnswer(msgspec.Struct, kw_only=True):
    """What the upstream said to a question."""

    text: str
    entry: Entry | None  # None if it was not stored
    may_serve: bool = True  # False for a tool call or a refusal, which only counts against its neighbours
    audited: str | None = None  # in an audit, the text of the answer that the cache chose
