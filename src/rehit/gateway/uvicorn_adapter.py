"""All that rehit uses of uvicorn's internals: its server's hooks, and its HTTP protocol for the fast path.

The fast path answers plain hits inside the parser's callbacks, with one write and no task, which is about
twice as fast as ASGI. Every other request goes on to the ASGI app, with its continuation in the scope.
"""

import logging
import multiprocessing
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rehit.core.errors import RehitError
from rehit.gateway.app import CONTINUATION, App
from rehit.pipeline.exchange import Continuation, Reply, Request

log = logging.getLogger("rehit")

Begin = Callable[[Request], Reply | Continuation]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_BACKLOG = 4096
_GRACE_SECONDS = 600  # as long as the SDKs wait for an answer
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep a connection, so they close first
_MAX_BYTES = 1 << 18  # the longest request body that the fast path buffers

# If uvicorn renamed one of these, our override would never be called, and nothing would say so.
_SERVER_HOOKS = ("startup", "on_tick", "capture_signals", "handle_exit")
_PROTOCOL_HOOKS = "on_headers_complete on_body on_message_complete on_response_complete shutdown".split()


class Server(uvicorn.Server):
    """Serves the gateway until a stop signal comes or the parent process dies."""

    def __init__(
        self, app: App, begin: Begin | None, max_body_bytes: int, on_ready: Callable[[], None]
    ) -> None:
        if not all(hasattr(uvicorn.Server, name) for name in _SERVER_HOOKS):
            raise RehitError(f"rehit does not work with uvicorn {uvicorn.__version__}; reinstall rehit")
        if not all(hasattr(HttpToolsProtocol, name) for name in _PROTOCOL_HOOKS):
            log.warning(
                "The fast path does not work with uvicorn %s, so hits are slower.", uvicorn.__version__
            )
            begin = None
        # The app leaves a reply unfinished on purpose when its stream is cut, and logs that itself.
        logging.getLogger("uvicorn.error").addFilter(
            lambda record: "without completing" not in str(record.msg)
        )
        self._on_ready = on_ready
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                http=protocol_for(begin, max_body_bytes) if begin else "httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        parent = multiprocessing.parent_process()
        return await super().on_tick(counter) or (parent is not None and not parent.is_alive())

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again on its way out, before the store has been saved.
        for number in STOP_SIGNALS:
            signal.signal(number, self.handle_exit)
        yield


def protocol_for(begin: Begin, max_body_bytes: int) -> type[HttpToolsProtocol]:
    limit = min(_MAX_BYTES, max_body_bytes)

    class FastPathProtocol(HttpToolsProtocol):
        _held: list[bytes] | None = None  # the body so far, while uvicorn has not been told of the request

        def on_headers_complete(self) -> None:
            if self._may_be_hit():
                self._held = []
            else:
                super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            if self._held is None:
                super().on_body(body)
            else:
                self._held.append(body)

        def on_message_complete(self) -> None:
            if self._held is not None:
                if self._answer(b"".join(self._held)):
                    self._held = None
                    return self.on_response_complete()
                self._hand_over()
            return super().on_message_complete()

        def shutdown(self) -> None:
            self._hand_over()
            super().shutdown()

        def _may_be_hit(self) -> bool:
            parser = self.parser
            if (self.cycle and not self.cycle.response_complete) or self.expect_100_continue:
                return False
            if parser.get_method() != b"POST" or parser.get_http_version() != "1.1":
                return False
            if not parser.should_keep_alive() or parser.should_upgrade():
                return False
            # The parser has already refused a length that is not a number, or that comes with chunks.
            return any(name == b"content-length" and int(value) <= limit for name, value in self.headers)

        def _answer(self, body: bytes) -> bool:
            if self.flow.write_paused:
                return False
            path, _, query_string = self.url.decode("latin-1").partition("?")
            try:
                reply = begin(Request("POST", path, query_string, self.headers, body))
            except Exception:  # raising would send a 400; the app will hit the same error and log it
                return False
            if not isinstance(reply, Reply):
                if path.startswith("/") and b"#" not in self.url:  # otherwise uvicorn parses another path
                    self.scope["state"][CONTINUATION] = reply
                return False
            assert isinstance(reply.body, bytes)
            head = b"\r\n".join(map(b": ".join, reply.headers))
            self.transport.write(
                b"HTTP/1.1 200 OK\r\n%b\r\ncontent-length: %d\r\n\r\n%b" % (head, len(reply.body), reply.body)
            )
            return True

        def _hand_over(self) -> None:
            held, self._held = self._held, None
            if held is not None:
                super().on_headers_complete()
                super().on_body(b"".join(held))

    return FastPathProtocol
