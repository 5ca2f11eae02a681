"""Generators as results: recorded while the caller reads them, and replayed on a hit."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any

from rehit.library.functions.results import MISSING, ResultCodec

SYNC, ASYNC = b"G", b"A"  # a stored generator starts with one of these, in place of a result's version


class Recording:
    """The items so far. Each is encoded at once, since the caller may go on to change it."""

    def __init__(
        self, codec: ResultCodec, subject: str, running: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self.running = running  # entered whenever the generator's own code runs
        self._codec, self._subject = codec, subject
        self._items: list[bytes] | None = []

    def add(self, item: Any) -> None:
        if self._items is not None and (encoded := self._codec.encode(item, self._subject)):
            self._items.append(encoded)
        else:
            self._items = None

    def spoil(self) -> None:
        """The caller has sent or thrown something in, which the key does not cover."""
        self._items = None

    def stored(self, form: bytes, returned: Any = None) -> bytes | None:
        self.add(returned)
        return None if self._items is None else form + (self._codec.encode(self._items, self._subject) or b"")


def recorded(
    source: Generator[Any, Any, Any], recording: Recording, keep: Callable[[bytes | None], None]
) -> Generator[Any, Any, Any]:
    """The source's items. `keep` is called only if the caller reads to the end."""
    resume: Callable[[Any], Any] = source.send
    given = None
    try:
        while True:
            try:
                with recording.running():
                    item = resume(given)
            except StopIteration as end:
                keep(recording.stored(SYNC, end.value))
                return end.value
            recording.add(item)
            try:
                resume, given = source.send, (yield item)
            except Exception as error:
                resume, given = source.throw, error
            if given is not None:
                recording.spoil()
    finally:
        source.close()


async def recorded_async(
    source: AsyncGenerator[Any, Any], recording: Recording, keep: Callable[[bytes | None], Awaitable[None]]
) -> AsyncGenerator[Any, Any]:
    resume: Callable[[Any], Any] = source.asend
    given = None
    try:
        while True:
            try:
                with recording.running():
                    item = await resume(given)
            except StopAsyncIteration:
                await keep(recording.stored(ASYNC))
                return
            recording.add(item)
            try:
                resume, given = source.asend, (yield item)
            except Exception as error:
                resume, given = source.athrow, error
            if given is not None:
                recording.spoil()
    finally:
        await source.aclose()


def decode_items(codec: ResultCodec, value: bytes) -> Any:
    """A stored generator's items and then what it returned, or MISSING."""
    encoded = codec.decode(value[1:])
    if not isinstance(encoded, list) or not all(type(item) is bytes for item in encoded):
        return MISSING
    items = list(map(codec.decode, encoded))
    return items if items and not any(item is MISSING for item in items) else MISSING


def replayed(codec: ResultCodec, value: bytes) -> Any:
    """A new generator of the stored items, or MISSING."""
    if (items := decode_items(codec, value)) is MISSING:
        return MISSING
    *items, returned = items

    def replay() -> Generator[Any, None, Any]:
        yield from items
        return returned

    async def replay_async() -> AsyncGenerator[Any, None]:
        for item in items:
            yield item

    return replay() if value[:1] == SYNC else replay_async()
