"""The one private part of aiohttp that rehit uses."""

import aiohttp


def take_unread(content: aiohttp.StreamReader) -> bytes:
    """The bytes that arrived before a connection broke, which aiohttp's own methods no longer return.

    If aiohttp renames its buffer, the client sees the same failure, only without these last bytes.
    """
    buffer = getattr(content, "_buffer", [])
    unread = b"".join(buffer)
    buffer.clear()
    return unread
