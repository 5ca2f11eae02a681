"""Replicas in this process, whose faults a test chooses."""

import asyncio
import json

from rehit.core.entry import Scope
from rehit.pipeline.exchange import Call, Reply, Request, UnreachableError
from rehit.protocols.registry import api_named
from rehit.upstreams.routing.options import HealthOptions
from rehit.upstreams.routing.router import Router


class Body:
    """Its pieces are bytes, or an error to raise."""

    def __init__(self, *pieces):
        self.pieces, self.is_closed = pieces, False

    async def __aiter__(self):
        for piece in self.pieces:
            if isinstance(piece, Exception):
                raise piece
            yield piece

    async def aclose(self):
        self.is_closed = True


class FakeReplica:
    service = "service"

    def __init__(self, number):
        self.number, self.calls, self.bodies = number, [], []
        self.status, self.is_down, self.is_frozen = 200, False, False
        self.pieces, self.headers, self.thawed = None, [], asyncio.Event()

    async def send(self, call):
        is_check = call.request.path == "/health"
        if not is_check:
            self.calls.append(call)
        if self.is_down:
            raise UnreachableError("cannot be reached")
        if self.is_frozen:
            await self.thawed.wait()
        if is_check:
            return Reply(404, [], b"")
        pieces = [b'{"id":"resp_%d"}' % self.number] if self.pieces is None else self.pieces
        self.bodies.append(Body(*pieces))
        return Reply(self.status, [(b"replica", b"%d" % self.number), *self.headers], self.bodies[-1])

    async def aclose(self):
        pass


class Fleet:
    def __init__(self, store, count, policy="cache-aware", interval=1000, **options):
        self.store, self.replicas = store, [FakeReplica(number) for number in range(count)]
        health = HealthOptions(interval=interval, timeout=interval)
        self.router = Router({str(r.number): r for r in self.replicas}, store, policy, health, **options)

    def call(self, body, api_name="chat", scope=None):
        api, text = api_named(api_name), json.dumps(body).encode()
        return Call(
            Request("POST", "/", "", [], text), scope or Scope(), api, api.parse(text, {}), self.store.clock()
        )

    async def send(self, call, stays_open=False):
        """The number of the replica that answered."""
        reply = await self.router.send(call)
        if not stays_open:
            await reply.body.aclose()
        return int(dict(reply.headers)[b"replica"])

    async def ask(self, system, *contents, scope=None, stays_open=False):
        return await self.send(self.call(chat(system, *contents), scope=scope), stays_open)

    def column(self, name):
        return [replica[name] for replica in self.router.status()]


def chat(system, *contents):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return {"model": "m", "messages": [{"role": "system", "content": system}, *turns]}


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.005)
