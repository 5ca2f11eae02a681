"""Which replica holds a conversation or a stored response, across processes and restarts."""

from collections.abc import Sequence

import msgspec

from rehit.core.entry import Entry, Layer
from rehit.core.keys import derive_key
from rehit.pipeline.exchange import Call
from rehit.protocols.conversation import SYSTEM_ROLES, Segment
from rehit.stores.tiered.store import TieredStore
from rehit.upstreams.prompt_memory import Owner

_FORMAT = "replica 1"
_KEEP_SECONDS = 3600.0
_RESPONSE_SECONDS = 30 * 86400.0  # as long as OpenAI keeps a response
_CALLER_ROLES = ("user", "tool", "function", "tools", *SYSTEM_ROLES)


class AffinityLog:
    """Stores which replica took a prompt or made a response, so that the next turn can follow it."""

    def __init__(self, store: TieredStore, service: str) -> None:
        self._store, self._service = store, service

    async def record(self, call: Call, segments: Sequence[Segment], replica_name: str) -> None:
        await self._put(call, self._key(call, segments), replica_name, _KEEP_SECONDS)

    async def record_response(self, call: Call, response_id: str, replica_name: str) -> None:
        await self._put(call, self._response_key(call, response_id), replica_name, _RESPONSE_SECONDS)

    async def maker_of(self, call: Call, response_id: str) -> str:
        """Returns the name of the replica that made the response, or an empty string."""
        (entry,) = await self._store.aget_many((self._response_key(call, response_id),))
        return entry.value.decode(errors="replace") if entry else ""

    async def take_previous_replica(self, call: Call, segments: Sequence[Segment]) -> str:
        """Returns the name of the previous turn's replica, or an empty string. Each entry is used once."""
        end = len(segments)
        while end and _is_from_caller(segments[end - 1]):
            end -= 1
        while end and not _is_from_caller(segments[end - 1]):
            end -= 1
        if not end:
            return ""
        (entry,) = await self._store.aget_many((self._key(call, segments[:end]),))
        if entry is None or not entry.value:
            return ""
        await self._store.aput_many((msgspec.structs.replace(entry, value=b""),))
        return entry.value.decode(errors="replace")

    async def _put(self, call: Call, key: str, replica_name: str, seconds: float) -> None:
        note = Entry(
            key=key,
            layer=Layer.ROUTE,
            value=replica_name.encode(),
            created_at=call.began_at,
            fresh_until=call.began_at + seconds,
            keep_until=call.began_at + seconds,
            tenant=call.scope.tenant,
            namespace=call.scope.namespace,
            model=Owner.of(call).model,
            tags=call.scope.tags,
        )
        await self._store.aput_many((note,))

    def _response_key(self, call: Call, response_id: str) -> str:
        return derive_key(Layer.ROUTE, call.scope.tenant, "", "response 1", self._service, ascii(response_id))

    def _key(self, call: Call, segments: Sequence[Segment]) -> str:
        tenant, namespace, model, _ = Owner.of(call)
        texts = (part for segment in segments for part in (segment.role, segment.text))
        return derive_key(Layer.ROUTE, tenant, namespace, _FORMAT, self._service, model, *texts)


def _is_from_caller(segment: Segment) -> bool:
    """Whether the caller, and not the model, wrote the segment."""
    return segment.role in _CALLER_ROLES or segment.role.endswith("_output")
