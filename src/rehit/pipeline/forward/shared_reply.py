"""One upstream reply, read once and relayed to every caller that waits for it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

from rehit.pipeline.exchange import Headers, UpstreamError

_BACKLOG_BYTES = 256 * 1024


class SharedReply:
    """Relays one reply to several callers. It holds the whole body, so that a late joiner gets all of it.

    A body that outgrows `max_bytes` is no longer held or joined: from then on the slowest listener sets
    the pace, and memory stays bounded. When the last listener leaves, the call is abandoned.

    A caller who leaves may have timed out on a call that hangs. So until more of the reply comes, the call
    is doubted: nobody joins it, and the retry makes a call of its own.
    """

    def __init__(self, max_bytes: int) -> None:
        self.task: asyncio.Task[None] | None = None
        self.status = 0
        self.headers: Headers = []
        self.body: bytes | None = None  # set where the reply came whole
        self.error: UpstreamError | None = None
        self.done = False
        self.overflowed = False
        self.is_doubted = False
        self.on_doubt: Callable[[], None] | None = None
        self.successor: Self | None = None  # a later call for the same answer, which came first
        self._is_abandoned = False
        self._max_bytes = max_bytes
        self._chunks: list[bytes] = []
        self._size = 0
        self._listeners: set[Listener] = set()
        self._room: asyncio.Future[None] | None = None

    @property
    def joinable(self) -> bool:
        return not (self.done or self.overflowed or self.is_doubted or self._is_abandoned)

    def listen(self) -> "Listener":
        listener = Listener(self, self._chunks)
        self._listeners.add(listener)
        return listener

    def begin(self, status: int, headers: Headers) -> None:
        """The reply will be relayed in chunks."""
        self.status, self.headers, self.is_doubted = status, headers, False
        self._wake()

    def complete(self, status: int, headers: Headers, body: bytes) -> None:
        self.status, self.headers, self.body = status, headers, body
        self.finish()

    def give_way(self, successor: Self) -> None:
        """Abandons a call that has sent nothing. Its callers find `successor` set, and listen to that."""
        if not (self.status or self.done) and self.task is not None:
            self.successor = successor
            self.finish(UpstreamError("Another call has answered."))
            self.task.cancel()

    async def feed(self, chunk: bytes) -> None:
        self.is_doubted = False
        self._size += len(chunk)
        if self._size > self._max_bytes:
            self.overflowed = True
            self._chunks.clear()
        else:
            self._chunks.append(chunk)
        for listener in self._listeners:
            listener.offer(chunk)
        while self.overflowed and any(listener.backlog > _BACKLOG_BYTES for listener in self._listeners):
            self._room = asyncio.get_running_loop().create_future()
            await self._room

    def held(self) -> bytes:
        return b"".join(self._chunks)

    def finish(self, error: UpstreamError | None = None) -> None:
        if not self.done:
            self.done, self.error = True, error and error.copy()
            self._wake()
            self._listeners.clear()  # they refer to this reply, and a cycle would keep the request in memory

    def make_room(self) -> None:
        if self._room is not None and not self._room.done():
            self._room.set_result(None)

    def leave(self, listener: "Listener") -> None:
        self._listeners.discard(listener)
        self.make_room()
        if self.done:
            return
        self.is_doubted = True
        if self.on_doubt:
            self.on_doubt()
        if not self._listeners and self.task is not None:
            self._is_abandoned = True
            self.task.cancel()

    def _wake(self) -> None:
        for listener in self._listeners:
            listener.wake()


class Listener:
    """One caller's view of a shared reply. As a reply's body, it is `Chunks`."""

    def __init__(self, reply: SharedReply, earlier: list[bytes]) -> None:
        self._reply = reply
        self._unread = deque(earlier)
        self.backlog = sum(map(len, earlier))
        self._waiter: asyncio.Future[None] | None = None

    async def until_headers(self) -> None:
        """Raises UpstreamError if there will be none."""
        reply = self._reply
        try:
            while not reply.status:
                if reply.error is not None:
                    raise reply.error.copy()
                await self._wait()
        except BaseException:
            reply.leave(self)
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        reply = self._reply
        while not self._unread:
            if reply.done:
                raise reply.error.copy() if reply.error else StopAsyncIteration
            await self._wait()
        chunk = self._unread.popleft()
        self.backlog -= len(chunk)
        if reply.overflowed:
            reply.make_room()
        return chunk

    async def aclose(self) -> None:
        self._reply.leave(self)

    def offer(self, chunk: bytes) -> None:
        self._unread.append(chunk)
        self.backlog += len(chunk)
        self.wake()

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter
