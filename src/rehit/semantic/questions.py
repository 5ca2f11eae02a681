"""What is asked of the semantic cache, and what it finds."""

import msgspec

from rehit.core.entry import Entry, Scope
from rehit.semantic.faq.rows import Audience
from rehit.semantic.records import History, Record


class UserQuestion(msgspec.Struct, kw_only=True):
    """The last user message of a call, with all that the semantic cache needs to look it up."""

    text: str
    key: str  # the key of the call's exact entry
    context: str  # a hash of everything else in the request
    scope: Scope
    model: str = ""
    began_at: float = 0.0
    history: History | None = None  # set if the earlier turns may match a reworded history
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
    may_serve: bool = True  # False for a tool call or a refusal, which is learned from but never served
    audited: str | None = None  # in an audit, the text of the answer that the cache chose
