"""An answer as a store entry, and back."""

from typing import Any

import msgspec

from rehit.core.entry import Entry
from rehit.core.prices import Usage
from rehit.pipeline.exchange import Headers
from rehit.protocols.base import Answer, Api

CHECKS_VERSION = 1  # of the checks that an answer passed; entries of release 0.1.0 have none


def answer_meta(api: Api, answer: Answer) -> dict[str, Any]:
    return {
        "api": api.name,
        "content_type": answer.content_type,
        "form": answer.form,
        "usage": msgspec.to_builtins(answer.usage),
        "version": answer.version,
        "checked": CHECKS_VERSION,
        **({"echo": answer.echo} if answer.echo else {}),
        **({"withheld": answer.withheld} if answer.withheld else {}),
    }


def stored_answer(entry: Entry) -> Answer | None:
    """None if the entry is not an answer that this release can read."""
    meta = entry.meta
    try:
        if not meta["content_type"].isprintable() or not meta["content_type"].isascii():
            return None  # it goes into a header
        usage = None if meta["usage"] is None else Usage(**meta["usage"])
        return Answer(
            body=entry.value,
            content_type=meta["content_type"],
            form=meta["form"],
            usage=usage,
            version=meta["version"],
            echo=meta.get("echo", "" if "checked" in meta else None),
            withheld=meta.get("withheld", ""),
            is_checked="checked" in meta,
        )
    except (KeyError, TypeError, AttributeError):
        return None


def answer_headers(api: Api, content_type: str, body: bytes) -> Headers:
    """Cookies, rate limits and request ids describe one call, so a replay has none."""
    return [(b"content-type", content_type.encode("latin-1")), *api.reply_headers(content_type, body)]
