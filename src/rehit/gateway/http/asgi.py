"""Runs an ASGI application, such as the admin routes, as a handler."""

import asyncio
from functools import partial
from urllib.parse import unquote

from starlette.types import ASGIApp, Message

from rehit.gateway.http.routes import Handler
from rehit.pipeline.exchange import Reply, Request


def asgi_handler(app: ASGIApp) -> Handler:
    """The application's replies are gathered whole, so it must not stream."""
    return lambda request: partial(_call, app, request)


async def _call(app: ASGIApp, request: Request) -> Reply:
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "scheme": "http",
        "method": request.method,
        "path": unquote(request.path),
        "raw_path": request.path.encode("latin-1"),
        "query_string": request.query_string.encode("latin-1"),
        "headers": request.headers,
    }
    sent: list[Message] = []
    is_received = False

    async def receive() -> Message:
        nonlocal is_received
        if is_received:
            await asyncio.Event().wait()  # a client that leaves cancels the whole task
        piece = await anext(request.rest, b"") if request.rest else request.body
        is_received = not (request.rest and piece)
        return {"type": "http.request", "body": piece, "more_body": not is_received}

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, receive, send)
    headers = [header for header in sent[0]["headers"] if header[0] != b"content-length"]
    return Reply(sent[0]["status"], headers, b"".join(message.get("body", b"") for message in sent[1:]))
