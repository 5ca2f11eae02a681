"""Keeps tenants apart in an inference server's own prefix cache, by a `cache_salt` for each."""

import asyncio
import logging
import os
from contextlib import suppress
from time import monotonic
from typing import Any

from msgspec.structs import replace

from rehit import __version__
from rehit.core.bounded import BoundedMap
from rehit.core.cache_salt import vllm_fields
from rehit.core.entry import FOREVER, INTERNAL_TAG, Entry, Layer, Scope
from rehit.core.keys import derive_key
from rehit.core.reasons import Reason
from rehit.pipeline.background import run_sized
from rehit.pipeline.decide import MAX_ENTRY_TAGS
from rehit.pipeline.exchange import Call, Reply, Request, Upstream, UpstreamError, whole_body
from rehit.pipeline.request.credentials import names_credential
from rehit.protocols.json_text import dumps, loads
from rehit.protocols.registry import MODEL_LIST_PATH
from rehit.protocols.text import MISSHAPEN, TextApi
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

_SALTED_SERVERS = ("vllm", "sglang", "rehit")  # as `owned_by` in their lists of models
_PROBE_SECONDS = 2.0
_RETRY_SECONDS = 30.0
_MAX_REMEMBERED = 1024
_USER_AGENT = (b"user-agent", f"rehit/{__version__}".encode())


class CacheSalting:
    """Wraps an upstream, asks what server it is, and salts each prompt if that server takes a salt."""

    def __init__(self, upstream: Upstream, store: TieredStore) -> None:
        self.service = upstream.service
        self._upstream, self._store = upstream, store
        self._server: str | None = None  # empty for one that takes no salt, and None until it has said
        self._asked_at: BoundedMap[str, float] = BoundedMap(_MAX_REMEMBERED)
        self._asking: asyncio.Task[None] | None = None

    @property
    def is_inference_server(self) -> bool:
        return bool(self._server)

    def start(self) -> None:
        """Asks ahead of the first request. A server that wants a key is asked again with a caller's."""
        self._asking = asyncio.create_task(self._ask(Request("GET", MODEL_LIST_PATH, "", [], b"")))

    async def send(self, call: Call) -> Reply:
        if self._server == "" or not isinstance(call.api, TextApi) or call.query is None:
            return await self._upstream.send(call)
        if self._server is None:
            await self._identify(call)
        if not self._server or call.query.bypass in (Reason.ENCODED, Reason.UNUSUAL):
            return await self._upstream.send(call)
        size = len(call.request.body)
        body = await run_sized(size, loads, call.request.body)
        fields = vllm_fields(
            self._store.secret, call.scope, body, await self._epoch(call.scope, call.began_at)
        )
        body |= fields if self._server == "vllm" else {"cache_salt": fields["cache_salt"]}
        salted = replace(call.request, body=await run_sized(size, dumps, body))
        reply = await self._upstream.send(replace(call, request=salted))
        if reply.status not in (400, 422):
            return reply
        reply.body = await whole_body(reply)
        if not any(name.encode() in reply.body for name in fields):
            return reply
        log.debug("%s refused a cache_salt, so the request is sent without one.", self.service)
        return await self._upstream.send(call)

    async def aclose(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
        await self._upstream.aclose()

    async def _identify(self, call: Call) -> None:
        while self._asking is not None and not self._asking.done():
            await asyncio.wait([self._asking])
        if self._server is None and monotonic() >= self._asked_at.get(call.scope.tenant, 0):
            self._asked_at[call.scope.tenant] = monotonic() + _RETRY_SECONDS
            assert call.api is not None
            path = call.api.model_list_path(call.request.path) or MODEL_LIST_PATH
            headers = [header for header in call.request.headers if names_credential(header[0].decode())]
            self._asking = asyncio.create_task(self._ask(Request("GET", path, "", headers, b"")))
            await asyncio.wait([self._asking])

    async def _ask(self, request: Request) -> None:
        request.headers.append(_USER_AGENT)
        status, body = 503, b""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                with suppress(UpstreamError):
                    reply = await self._upstream.send(Call(request, Scope(may_store=False)))
                    status, body = reply.status, await whole_body(reply)
        except TimeoutError:
            return
        if status in (200, 404, 405):
            self._server = _server_named_in(body)
        elif status in (502, 503):  # it may be starting, and the first prompts that it takes need a salt too
            self._asked_at.clear()

    async def _epoch(self, scope: Scope, now: float) -> str:
        """A random value, stored with the labels of all who used it, so that an erasure ends it."""
        key = derive_key(Layer.ROUTE, scope.tenant, scope.namespace, "cache salt 1")
        tags = tuple(tag for tag in scope.tags if tag.startswith(INTERNAL_TAG))
        (entry,) = await self._store.aget_many((key,))
        if entry is not None and set(tags) <= set(entry.tags):
            return entry.value.hex()
        if entry is not None and len(entry.tags) + len(tags) < MAX_ENTRY_TAGS:
            if scope.may_store:
                self._store.add_tags((key,), tags, now)
            return entry.value.hex()
        labels: dict[str, Any] = {"tenant": scope.tenant, "namespace": scope.namespace, "tags": tags}
        entry = Entry(
            key=key,
            layer=Layer.ROUTE,
            value=os.urandom(16),
            created_at=now,
            fresh_until=FOREVER,
            keep_until=FOREVER,
            **labels,
        )
        if scope.may_store:
            await self._store.aput_many((entry,))
        return entry.value.hex()


def _server_named_in(model_list: bytes) -> str:
    with suppress(*MISSHAPEN):
        owners = {str(model.get("owned_by")).lower() for model in loads(model_list)["data"]}
        return next((name for name in _SALTED_SERVERS if name in owners), "")
    return ""
