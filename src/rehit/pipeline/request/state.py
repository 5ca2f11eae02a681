"""One request on its way through the pipeline."""

from msgspec import Struct

from rehit.core.entry import Entry
from rehit.pipeline.exchange import Call, Upstream
from rehit.pipeline.matcher import Match
from rehit.pipeline.request.context import Context
from rehit.protocols.base import Api, Query


class RequestState(Struct):
    call: Call
    api: Api
    query: Query
    context: Context
    upstream: Upstream
    service: str  # read once, since the upstream's may change meanwhile
    started: float  # by the performance counter
    key: str = ""  # what the client is told
    store_as: str = ""  # the key, or a child of it where the key's entry cannot take this request's form
    previous: Entry | None = None  # what an answer would replace
    match: Match | None = None
    was_hit: bool = False
    has_fallback: bool = False  # a stale answer stands by, should the upstream fail

    def key_in(self, tenant: str, identity: bytes | None = None) -> str:
        return self.context.key(tenant, self.api, self.service, identity or self.query.identity)

    @property
    def source(self) -> str:
        """Where the answer comes from, apart from the body."""
        return f"{self.service} {self.context.address}"
