"""One request on its way through the pipeline."""

from msgspec import Struct

from rehit.core.entry import Entry
from rehit.pipeline.exchange import Call, Upstream
from rehit.pipeline.matcher import Match
from rehit.pipeline.request.reader import KeyedRequest
from rehit.protocols.base import ParsedRequest


class RequestState(Struct):
    """Carries a request, and what its look-up found, from one step of the pipeline to the next."""

    request: KeyedRequest
    query: ParsedRequest
    call: Call
    upstream: Upstream
    started: float  # by the performance counter
    is_numbered: bool = False  # its run has given it a sample number
    is_answered: bool = False  # the caller has had a hit, so any call is the cache's own
    previous: Entry | None = None  # the entry that a new answer would replace
    match: Match | None = None  # the semantic cache's result, if it was asked

    def key_in(self, tenant: str, identity: bytes | None = None) -> str:
        return self.request.key_for(tenant, identity or self.query.identity)

    @property
    def source(self) -> str:
        """Where the answer comes from: the service, the path and the headers that count."""
        return f"{self.request.service} {self.request.context.full_address}"

    @property
    def audience(self) -> str:
        """All besides the body that two questions must share for one to get the other's answer."""
        return f"{self.source}\n{self.request.user}" if self.request.user else self.source
