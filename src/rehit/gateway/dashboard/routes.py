"""The dashboard's routes. Its static files hold no data and are public; its API needs the admin token."""

import asyncio
import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from rehit.admin.inspection import find_entry
from rehit.gateway.dashboard.browsing import PAGE_SIZE, list_entries, marks_of, show_entry
from rehit.settings.gateway import Settings
from rehit.stores.tiered.store import TieredStore

Body = TypeVar("Body")

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_MAX_PIN_BYTES = 4096
_GONE = "There is no entry with that key."
_HEADERS = {
    # Trusted types make the browser itself refuse any attempt to write text into the page as markup.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class _Pin(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    pinned: bool


def page_routes() -> list[Route]:
    def page_file(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        file = next((file for file in _STATIC.iterdir() if file.name == name and file.suffix in _TYPES), None)
        if file is None:
            raise HTTPException(404)
        return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])

    async def to_page(_: Request) -> Response:
        return RedirectResponse("rehit/")  # relative, so that it holds behind a proxy

    return [Route("/rehit", to_page), Route("/rehit/", page_file), Route("/rehit/static/{name}", page_file)]


def api_routes(store: TieredStore, settings: Settings) -> list[Route]:
    def entries(request: Request) -> Response:
        asked = request.query_params
        numbers = asked.get("offset", "0"), asked.get("limit", str(PAGE_SIZE))
        if not all(number.isdecimal() and len(number) < 13 for number in numbers):
            raise HTTPException(400, "offset and limit must be whole numbers from 0.")
        filters = asked.get("q", ""), asked.get("layer", ""), asked.get("pinned") == "true"
        return _json(list_entries(store, *filters, *map(int, numbers)))

    def entry(request: Request) -> Response:
        shown = show_entry(store, request.query_params.get("key", ""))
        if shown is None:
            raise HTTPException(404, _GONE)
        return _json(shown)

    async def pin(request: Request) -> Response:
        wanted = await read_json(request, _Pin, _MAX_PIN_BYTES)
        if not await asyncio.to_thread(store.set_pinned, wanted.key, wanted.pinned):
            raise HTTPException(404, _GONE)
        return _json(wanted)

    def semantic_hits(_: Request) -> Response:
        from rehit.semantic.lookup.hits import recent_hits

        names = ("time", "tenant", "namespace", "model", "key", "question", "matched", "similarity", "detail")
        hits = recent_hits(store)
        marks = {key: marks_of(find_entry(store, key)) for key in {hit.key for hit in hits}}
        return _json(
            {"hits": [{name: getattr(hit, name) for name in names} | marks[hit.key] for hit in hits]}
        )

    def features(_: Request) -> Response:
        return _json({"semantic": settings.semantic_options().enabled, "prices": bool(settings.prices)})

    return [
        Route("/rehit/api/entries", entries),
        Route("/rehit/api/entry", entry),
        Route("/rehit/api/pin", pin, methods=["POST"]),
        Route("/rehit/api/semantic-hits", semantic_hits),
        Route("/rehit/api/features", features),
    ]


async def read_json(request: Request, kind: type[Body], max_bytes: int = 65_536) -> Body:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > max_bytes:
            raise HTTPException(413, f"The body is over {max_bytes} bytes.")
    try:
        return msgspec.json.decode(body.strip() or b"{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is not valid: {error}") from None


def _json(value: Any) -> Response:
    """In ASCII, since a prompt may hold half of a surrogate pair."""
    return Response(
        json.dumps(value, default=msgspec.to_builtins), headers=_HEADERS, media_type="application/json"
    )
